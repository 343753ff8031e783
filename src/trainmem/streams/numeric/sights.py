"""Findings for what a person would see in the plot of a numeric log."""

import math

import numpy as np

from trainmem.report.page import Finding
from trainmem.report.text import first_few
from trainmem.streams.numeric.cycles import Cycle
from trainmem.streams.numeric.events import Event
from trainmem.streams.numeric.reading import Series
from trainmem.streams.roles import STEP_NAMES

_MOST_NAMED = 5
_LEAD, _TAIL = 10, 30  # updates before a spike's first sign, and after it, for `measure spike`


def counts_steps(series: Series) -> bool:
    return not series.time_name or series.time_name.casefold().split()[-1] in STEP_NAMES


def _unit(series: Series) -> str:
    return "steps" if counts_steps(series) else f"of {series.time_name!r}"


def duration(series: Series, values: float) -> str:
    """So many logged values, in the log's own time."""
    count, time = (f"{float(f'{x:.2g}'):,.10g}" for x in (values, values * series.spacing))
    if series.spacing == 1:
        return f"{time} {_unit(series)}"
    return f"{time} {_unit(series)}, or {count} logged values"


def _moment(series: Series, event: Event) -> str:
    run = f" of run {series.run_names[event.run]}" if len(series.runs) > 1 else ""
    return f"{'step' if counts_steps(series) else series.time_name} {event.step:.10g}{run}"


def sights(series: Series, cycle: Cycle | None) -> list[Finding]:
    statements = []
    wordings = {"divergence": _diverged, "rise": _rose, "spike": _spiked, "drop": _dropped}
    for kind, word in wordings.items():
        if events := [event for event in series.events if event.kind == kind]:
            statements.append(word(series, events))
    if cycle and sum(event.kind == "drop" for event in series.events) < 3:  # stairs repeat too
        statements.append(_cycled(series, cycle))
    return statements


def _moments(series: Series, events: list[Event]) -> str:
    return first_few([_moment(series, event) for event in events], _MOST_NAMED)


def _diverged(series: Series, events: list[Event]) -> Finding:
    first = events[0]
    growth = f"It had grown from {first.level:.4g} to {first.peak:.4g}. " if first.peak else ""
    detail = (
        f"{growth}From {first.end:.10g} on it has no finite value, so the figures below are of "
        f"what came before.{_command(series, first.first_sign, first.step)}"
    )
    return Finding("Did it diverge?", f"Yes, at {_moments(series, events)}.", detail)


def _rose(series: Series, events: list[Event]) -> Finding:
    first = events[0]
    detail = f"It left a level of {first.level:.4g}, and reached {first.peak:.4g}."
    answer = f"Yes: it rises at {_moments(series, events)}, and does not come back."
    return Finding(
        "Did it leave its level?", answer, detail + _command(series, first.first_sign, first.step)
    )


def _spiked(series: Series, events: list[Event]) -> Finding:
    highest = sorted(events, key=lambda event: event.level - (event.peak or 0))
    top = highest[0]
    end = "the log ends there" if top.end is None else f"is back at {top.end:.10g}"
    which = "The highest" if len(events) > 1 else "It"
    detail = f"{which} goes from {top.level:.4g} to {top.peak:.4g}, and {end}."
    several = f"{len(events):,} of them, the highest first: " if len(events) > 1 else ""
    answer = f"Yes, {several}at {_moments(series, highest)}."
    return Finding("Are there spikes?", answer, detail + _command(series, top.first_sign, top.step))


def _at_epochs(series: Series, events: list[Event]) -> bool | None:
    """Whether each comes where an epoch begins. None if the log cannot tell."""
    starts = series.epoch_starts
    if starts is None or (len(starts) > 1 and np.median(np.diff(starts)) < 8 * series.spacing):
        return None
    distances = (np.abs(starts - event.first_sign) for event in events)
    return all((distance <= 2 * series.spacing).any() for distance in distances)


def _dropped(series: Series, events: list[Event]) -> Finding:
    first, at_epochs = events[0], _at_epochs(series, events)
    learnt = (
        "the model has learnt the rows that it now sees again. That is no bug, but only a held-out "
        "loss tells whether it got better."
    )
    if at_epochs:
        meaning = f"Usually {learnt}"
    elif at_epochs is None:
        meaning = f"Usually the rate was cut there, or an epoch begins and {learnt}"
    else:
        meaning = (
            "Not every drop comes with a new epoch. Look for a cut of the rate, or other data."
        )
    where = ", where an epoch begins" if at_epochs else ""
    detail = f"The first drop is from {first.level:.4g} to {first.peak:.4g}. {meaning}"
    return Finding("Does it fall in stairs?", f"Yes, at {_moments(series, events)}{where}.", detail)


def _command(series: Series, first_sign: float, step: float) -> str:
    if not counts_steps(series):
        return ""
    # The cause may lie anywhere since the value before, and show only in the next one.
    lead = _LEAD + math.ceil(2 * (series.spacing - 1))
    at = max(1, int(first_sign) - lead)
    rows = "" if series.time_name else " and each row is an update"
    return (
        f" If this is a training loss{rows}, this explains it: trainmem measure spike --at {at} "
        f"--updates {int(step) - at + _TAIL} -- python train.py"
    )


def _cycled(series: Series, cycle: Cycle) -> Finding:
    detail = (
        f"Without the trend, neighbouring values have a correlation of {cycle.neighbours:.2g}. "
        "Look for shards, epochs or a schedule with that period."
    )
    if cycle.jump is not None:
        spikes = [event for event in series.events if event.kind == "spike"]
        at_epochs = ", where an epoch begins" if spikes and _at_epochs(series, spikes) else ""
        detail = (
            f"It jumps up once in each period{at_epochs}. Usually the data are not shuffled across "
            "sources, or the script does something that often: it restarts the rate, clears the "
            "optimizer, or switches between train() and eval()."
        )
        if not spikes:  # which would have given the command
            step = float(max(series.times, key=len)[cycle.jump])
            detail += _command(series, step, step)
    period = f"{cycle.period * series.spacing:,.4g} {_unit(series)}"
    return Finding("Does it repeat?", f"Yes, with a period of {period}.", detail)
