"""The jumps of a watched job's loss, what changed at each, and how to prove it. No torch here."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trainmem.stats.jumps import jumps_in
from trainmem.watching.moments import (
    EPOCH,
    GRADIENT_NORM,
    IN_EVAL_MODE,
    LOSS_SCALE,
    OPTIMIZER_STEPS,
    OVER_SECOND_MOMENT,
)
from trainmem.watching.store import SaveId, SaveNote

SIGNS = (GRADIENT_NORM, OVER_SECOND_MOMENT, IN_EVAL_MODE, OPTIMIZER_STEPS, LOSS_SCALE, EPOCH)
_LEAD = 8  # updates by which a cause may come before its jump
_TAIL = 40  # updates after it, in which to see whether it recovers
_PAST = 200  # rows before a start, against which its first ones are judged
_USUAL = 32  # rows before a jump's lead, with which a sign is compared
_FEWEST_USUAL = 4
_STANDS_OUT = 2  # times the most of those
_RATE_JUMP = 1.5  # from one update to the next


@dataclass(frozen=True)
class LossJump:
    start: int
    step: int
    kind: str  # "spike", or "rise" if it does not come back
    level: float  # before it
    peak: float
    suspects: list[str]  # what changed there, the most telling first
    command: str


def jumps_of(rows: pd.DataFrame, saves: Mapping[SaveId, SaveNote]) -> list[LossJump]:
    """Each start is looked at with the past that it resumed from, so a rollback hides nothing."""
    jumps: dict[int, LossJump] = {}
    past = rows.iloc[:0]
    for start, of_start in rows.groupby("start"):
        first = of_start["step"].iloc[0]
        past = pd.concat([past[past["step"] < first], of_start])
        curve = past.iloc[-len(of_start) - _PAST :].dropna(subset="loss")
        steps = curve["step"].to_numpy()
        for jump in jumps_in(curve["loss"].to_numpy(float)) if len(curve) else ():
            first_sign, step = int(steps[jump.first_sign]), int(steps[jump.start])
            if jump.kind != "drop" and step >= first and step not in jumps:
                suspects = list(_suspects(past, first_sign, step))
                command = _command(past, saves, first_sign, step)
                jumps[step] = LossJump(
                    int(start), step, jump.kind, jump.level, jump.peak, suspects, command
                )
    return sorted(jumps.values(), key=lambda jump: jump.step)


def _suspects(rows: pd.DataFrame, first_sign: int, step: int) -> Iterator[str]:
    # From the row before, since a change shows between two.
    near = rows[rows["step"].between(first_sign - _LEAD - 1, step + 1)]
    usual = rows[rows["step"] < first_sign - _LEAD].iloc[-_USUAL:]
    yield from _done_by_the_script(near)
    yield from _seen_in_training(near, usual, step)


def _done_by_the_script(near: pd.DataFrame) -> Iterator[str]:
    for at, _, _ in _changes(near, "start"):
        yield f"the job resumed at update {at}"
    for at, before, after in _changes(near, OPTIMIZER_STEPS):
        if after < before:
            yield f"the optimizer's count fell from {before:.0f} to {after:.0f} at update {at}"
    for at, before, after in _changes(near, IN_EVAL_MODE)[-1:]:
        yield f"modules went into {'eval' if after > before else 'training'} mode at update {at}"
    for at, before, after in _changes(near, "lr"):
        if after > _RATE_JUMP * before:
            yield f"the rate rose from {before:.3g} to {after:.3g} at update {at}"
            break


def _seen_in_training(near: pd.DataFrame, usual: pd.DataFrame, step: int) -> Iterator[str]:
    if rise := _rise(usual, near[near["step"] < step], OVER_SECOND_MOMENT):
        yield f"the gradient outgrew its second moment {rise}"
    elif rise := _rise(usual, near[near["step"] <= step], GRADIENT_NORM):
        yield f"the gradient's norm rose {rise}"
    for at, before, after in _changes(near, LOSS_SCALE)[:1]:
        yield f"the loss scale went from {before:g} to {after:g} at update {at}"
    # Short epochs begin near every update.
    is_rare = len(_changes(usual, EPOCH)) < 2
    for at, before, after in _changes(near, EPOCH)[-1:]:
        if is_rare and after > before:
            yield f"an epoch began at update {at}"


def _changes(rows: pd.DataFrame, column: str) -> list[tuple[int, float, float]]:
    """The step of each, and the values before and after it."""
    known = rows.dropna(subset=column)
    steps, values = known["step"].to_numpy(), known[column].to_numpy(float)
    return [
        (int(steps[at + 1]), values[at], values[at + 1]) for at in np.flatnonzero(np.diff(values))
    ]


def _rise(usual: pd.DataFrame, near: pd.DataFrame, column: str) -> str:
    before, there = usual[column].dropna(), near.dropna(subset=column)
    if len(before) < _FEWEST_USUAL or not before.median():
        return ""
    high = there[there[column] > _STANDS_OUT * before.max()]
    if high.empty:
        return ""
    times = high[column].iloc[0] / before.median()
    return f"to {times:,.0f} times the usual at update {high['step'].iloc[0]}"


def _command(
    rows: pd.DataFrame, saves: Mapping[SaveId, SaveNote], first_sign: int, step: int
) -> str:
    """From the last save of this history that no later one has overwritten."""
    history = set(zip(rows["start"], rows["step"], strict=True))
    newest = {file: save for save in sorted(saves) for file in saves[save].files}
    usable = [
        (save.step, saves[save].is_whole, file)
        for file, save in newest.items()
        if save.step < first_sign - 1 and (save.start, save.step) in history
    ]
    whole = [save for save in usable if save[1]]
    saved_after, _, file = max(whole or usable, default=(0, False, ""))
    at = max(1, first_sign - _LEAD - saved_after)
    origin = f" --from {shlex.quote(file)}" if file else ""
    script = "RESUME_COMMAND" if file else "TRAIN_COMMAND"
    updates = step - saved_after - at + _TAIL
    return f"trainmem measure spike{origin} --at {at} --updates {updates} -- {script}"
