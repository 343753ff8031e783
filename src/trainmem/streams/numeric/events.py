"""What a person sees first in the plot of a loss: a divergence, spikes, a rise, or a cycle."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import ndimage

_BLOCK = 25  # values; the level at one is the median of the two blocks before its own
_NEAR = 21  # blocks, over which the scatter around that level is taken
_HIGH, _BACK = 10, 3  # times that scatter: where a spike counts, and where it begins and ends
_BLOWN_UP = 100  # times the first values
_LEAST_CYCLES = 5
_FALSE_CYCLE = 1e-4  # the chance of one in noise, were its spectrum known
_MOST_VALUES = 2**20  # the latest of a run, in which a cycle is looked for


@dataclass(frozen=True)
class Event:
    kind: Literal["divergence", "rise", "spike"]
    run: int
    step: float  # at which it begins, in the log's own time
    end: float | None  # at which it is over, or has no finite value any more
    level: float  # before it
    peak: float | None


@dataclass(frozen=True)
class Cycle:
    period: float  # in logged values
    neighbours: float  # their correlation, without the trend


def events_in(run: int, values: np.ndarray, times: np.ndarray) -> list[Event]:
    events = []
    for start, end, level in _excursions(values):
        back = float(times[end]) if end < len(values) else None
        kind: Literal["rise", "spike"] = "rise" if back is None and end - start > 2 else "spike"
        peak = float(values[start:end].max())
        events.append(Event(kind, run, float(times[start]), back, level, peak))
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
    if events and (last := events[-1]).end is None:
        return [*events[:-1], replace(last, kind="divergence", end=lost)]
    # In a few values there is no scatter to judge by, but growth by magnitudes is plain.
    level = float(np.abs(values[finite[:3]]).min())
    tame = finite[np.abs(values[finite]) <= _BLOWN_UP * level]
    if not level or tame[-1] == finite[-1]:
        return [*events, Event("divergence", run, lost, lost, float(values[finite[-1]]), None)]
    step, peak = float(times[tame[-1] + 1]), float(values[finite].max())
    return [*events, Event("divergence", run, step, lost, float(values[tame[-1]]), peak)]


def without_spikes(values: np.ndarray, times: np.ndarray, events: list[Event]) -> np.ndarray:
    calm = np.ones(len(values), dtype=bool)
    for event in events:
        start, end = np.searchsorted(
            times, [event.step, np.inf if event.end is None else event.end]
        )
        calm[start:end] = False
    return values[calm]


def _excursions(values: np.ndarray) -> list[tuple[int, int, float]]:
    """Where each begins, where it is back, and the level that it left."""
    size = max(3, min(_BLOCK, len(values) // 8))
    count = -(-len(values) // size)
    if count < 4:
        return []
    blocks = np.pad(values, (0, count * size - len(values)), mode="reflect").reshape(count, size)
    medians = np.median(blocks, axis=1)
    # Of a loss that falls, the earlier block is the higher, and so the safer level.
    levels = np.maximum(
        medians[np.maximum(np.arange(count) - 2, 0)], medians[np.maximum(np.arange(count) - 1, 0)]
    )
    spreads = np.quantile(np.abs(blocks - levels[:, None]), 0.75, axis=1) / 1.15
    scatter = _local_median(spreads, _NEAR)
    scatter = np.maximum(scatter, 1e-3 * np.abs(levels))
    high = np.flatnonzero((blocks > (levels + _HIGH * scatter)[:, None]).ravel()[: len(values)])
    excursions, end = [], size
    for index in high[scatter[high // size] > 0]:
        if index >= end:
            level = float(levels[index // size])
            limit = level + _BACK * scatter[index // size]
            start = int(index)
            while start > end and values[start - 1] > limit:
                start -= 1
            end = _back(values, int(index), limit)
            excursions.append((start, end, level))
    return excursions


def _local_median(values: np.ndarray, width: int) -> np.ndarray:
    """Padded here, since SciPy 1.15 is wrong for a filter that is wider than its input."""
    half = width // 2
    return np.asarray(ndimage.median_filter(np.pad(values, half, "reflect"), width)[half:-half])


def _back(values: np.ndarray, start: int, limit: float) -> int:
    reach = 64  # grown in stages, so that many spikes do not each scan the rest of the run
    while start + reach < len(values) and values[start : start + reach].min() > limit:
        reach *= 8
    below = values[start : start + reach] <= limit
    return start + int(below.argmax()) if below.any() else len(values)


def find_cycle(values: np.ndarray) -> Cycle | None:
    """A line in the spectrum of the steps between neighbours, which have next to no trend."""
    values = values[-_MOST_VALUES:]
    steps = np.diff(values)
    if len(steps) < 100 or not steps.std():
        return None
    steps = np.clip(steps, *np.quantile(steps, [0.002, 0.998]))
    power = np.abs(np.fft.rfft((steps - steps.mean()) * np.hanning(len(steps)))) ** 2
    # A neighbourhood that is wide on one side only would misjudge a spectrum that slopes.
    usual = _local_median(power, 41) / math.log(2)
    lines = np.flatnonzero(
        power > 2 * math.log(len(power) / _FALSE_CYCLE) * np.maximum(usual, 1e-9 * power.max())
    )
    lines = lines[lines >= _LEAST_CYCLES]
    if not len(lines):
        return None
    near = np.arange(lines[0] - 1, min(lines[0] + 4, len(power)))
    period = len(steps) / float(np.average(near, weights=power[near]))
    period = round(period) if abs(period - round(period)) < 0.02 * period else period
    rest = values - ndimage.uniform_filter1d(values, max(2, round(period)), mode="nearest")
    return Cycle(float(period), float(np.corrcoef(rest[1:], rest[:-1])[0, 1]))
