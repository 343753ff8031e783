"""The jumps of a run in the log's own time, and its divergence."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from trainmem.stats.jumps import jumps_in

_BLOWN_UP = 100  # times the first values


@dataclass(frozen=True)
class Event:
    kind: Literal["divergence", "rise", "spike", "drop"]
    run: int
    step: float  # at which it begins, in the log's own time
    end: float | None  # at which it is over, or has no finite value any more
    level: float  # before it
    peak: float | None  # of a drop, the level after it
    first_sign: float  # before `step`, if it climbs gradually


def events_in(run: int, values: np.ndarray, times: np.ndarray) -> list[Event]:
    events = []
    for jump in jumps_in(values):
        step, first_sign = float(times[jump.start]), float(times[jump.first_sign])
        end = None if jump.end is None else float(times[jump.end])
        events.append(Event(jump.kind, run, step, end, jump.level, jump.peak, first_sign))
    return events


def divergence(
    run: int, values: np.ndarray, times: np.ndarray, events: list[Event], may_be_empty: bool
) -> list[Event]:
    """The events, with a divergence if the run ends in more non-finite values than it had before.

    Where NaN also stands for an empty cell, one or two may be no more than a closing row.
    """
    finite = np.flatnonzero(np.isfinite(values))
    usual = int(np.diff(finite, prepend=-1).max()) - 1
    if len(values) - 1 - finite[-1] <= max(2 * usual, 2 * may_be_empty):
        return events
    lost = float(times[finite[-1] + 1])
    if events and (last := events[-1]).end is None and last.kind != "drop":
        return [*events[:-1], replace(last, kind="divergence", end=lost)]
    # In a few values there is no scatter to judge by, but growth by magnitudes is plain.
    level = float(np.abs(values[finite[:3]]).min())
    tame = finite[np.abs(values[finite]) <= _BLOWN_UP * level]
    if not level or tame[-1] == finite[-1]:
        return [
            *events,
            Event("divergence", run, lost, lost, float(values[finite[-1]]), None, lost),
        ]
    step, peak = float(times[tame[-1] + 1]), float(values[finite].max())
    return [*events, Event("divergence", run, step, lost, float(values[tame[-1]]), peak, step)]


def calm_stretches(values: np.ndarray, times: np.ndarray, events: list[Event]) -> list[np.ndarray]:
    """The run, cut at its events, without its spikes."""
    stretches, first = [], 0
    for event in events:
        start, end = np.searchsorted(times, [event.first_sign, event.end or event.step])
        stretches.append(values[first:start])
        first = max(first, end)
    return [stretch for stretch in (*stretches, values[first:]) if len(stretch)]


def without_spikes(values: np.ndarray, times: np.ndarray, events: list[Event]) -> np.ndarray:
    calm = np.ones(len(values), dtype=bool)
    for event in events:
        if event.kind != "drop":
            end = np.inf if event.end is None else event.end
            calm[slice(*np.searchsorted(times, [event.first_sign, end]))] = False
    return values[calm]
