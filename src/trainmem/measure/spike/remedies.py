"""Try remedies from several starts, and to the last update that there is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.measure.spike.courses import BranchCourse, Intervention
from trainmem.measure.spike.culprits import LOOK_BACK
from trainmem.measure.spike.inquiry import LOWER_RATES, Inquiry, changed, shuffled
from trainmem.measure.spike.names import (
    AS_IT_IS,
    CLIP,
    ENDING,
    KEEP_STATE,
    ONE_MODE,
    ROLL_BACK,
    SHUFFLE,
    SKIP,
)
from trainmem.stats.jumps import jumps_in
from trainmem.stats.spikes import rises, spread

_ALIKE = 0.02  # of the best final loss; remedies that end this close count as equally good
_LEAD = 3  # updates before the first sign, for the latest start
_CLIP = 1.5  # times the usual norm
_SETTLING = 16  # updates
_BRIEF = 2  # updates; a jump of the training loss that is no longer is one odd batch
# These put right what the script does wrong, so the level at which they end is the right one.
_MENDS = (SKIP, ONE_MODE, KEEP_STATE, SHUFFLE)
_SAME_FROM_ANY_START = (AS_IT_IS, SKIP, ROLL_BACK, KEEP_STATE)


@dataclass
class Trial:
    remedy: str
    start: int  # a reading
    course: BranchCourse
    spikes_at: int | None  # an update

    @property
    def readings(self) -> np.ndarray:
        later = self.course.held_out[self.start :]
        return np.asarray(later[~np.isnan(later)])

    @property
    def final(self) -> float:
        return float(self.readings[-ENDING:].mean())


class Remedies:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._window = inquiry, inquiry.window
        spike = inquiry.spike
        first_sign = min([spike.onset - 1, inquiry.facts.get("at", spike.onset), *inquiry.culprits])
        latest = max(0, first_sign - _LEAD)
        self.starts = sorted({0, latest // 2, latest})
        self._states = self._window.states(Intervention(keep=self.starts))
        self.level = float(np.median(inquiry.original.held_out[: first_sign + 1][-LOOK_BACK:]))
        self.clip = _CLIP * float(np.median(inquiry.original.gradient[: max(1, first_sign)]))
        self.noticed = min(spike.peak, spike.onset + LOOK_BACK, self._window.count)
        self._rolled_back = range(first_sign, max([self.noticed - 1, *inquiry.culprits]) + 1)
        self.trials: list[Trial] = []
        self.margin = 0.0

    def recommend(self, *, stays_slow: bool) -> str | None:
        """The mildest that has no spike from any start, and ends as well as any that has none."""
        as_it_is = self._try(AS_IT_IS, lambda start: Intervention(), 0)
        best = next(filter(None, map(self._best_of, self._stages())), None)
        if best is None or self._inquiry.cause != "batches" or stays_slow:
            return best.remedy if best else None
        # The others come again. This one has passed, if it ends where the run would have.
        has_recovered = as_it_is.final <= best.final + self.margin
        return AS_IT_IS if has_recovered and best.remedy == SKIP else best.remedy

    def _stages(self) -> list[dict[str, Callable[[int], Intervention]]]:
        """A later stage is tried only if nothing holds in the one before."""
        inquiry, end = self._inquiry, len(self._window.updates)
        plans = inquiry.cures | {text: changed(text) for text in LOWER_RATES}
        if 0 < self.clip < math.inf:
            plans[CLIP] = changed(f"clip={self.clip:.2g}")
        plans[ROLL_BACK] = Intervention(skip=self._rolled_back)
        makers: dict[str, Any] = {
            name: lambda start, plan=plan: plan for name, plan in plans.items()
        }
        makers[SHUFFLE] = lambda start: shuffled(start, end)
        stages = [[*inquiry.cures, *LOWER_RATES[:2]], [CLIP, LOWER_RATES[2], ROLL_BACK]]
        if inquiry.cause == "data":
            stages = [[SHUFFLE]]
        elif inquiry.cause == "batches":
            stages = [[SKIP], [CLIP], [*LOWER_RATES[:2], ROLL_BACK]]
        elif inquiry.cause in ("mode", "state reset") or inquiry.facts.get("is_jump"):
            stages = [list(inquiry.cures), [*LOWER_RATES[:2]]]
        return [{name: makers[name] for name in stage if name in makers} for stage in stages]

    def _best_of(self, stage: dict[str, Callable[[int], Intervention]]) -> Trial | None:
        firsts = [self._try(name, make, 0) for name, make in stage.items()]
        holding = list(filter(self.holds, firsts))
        while holding:
            best = min(holding, key=lambda trial: trial.final)
            jitter = spread(best.readings[-4 * ENDING :])
            self.margin = max(_ALIKE * abs(best.final), 2 * jitter)
            mildest = next(trial for trial in holding if trial.final <= best.final + self.margin)
            name = mildest.remedy
            starts = () if name in _SAME_FROM_ANY_START else self.starts[1:]
            if all(self.holds(self._try(name, stage[name], start)) for start in starts):
                return mildest
            holding = [trial for trial in holding if trial is not mildest]
        return None

    def holds(self, trial: Trial) -> bool:
        if trial.spikes_at is not None or not math.isfinite(trial.final):
            return False
        slack = max(0.1 * abs(self.level), 2 * spread(trial.readings))
        return trial.remedy in _MENDS or trial.final <= self.level + slack

    def _try(self, name: str, make: Callable[[int], Intervention], start: int) -> Trial:
        inquiry, window = self._inquiry, self._window
        course = inquiry.courses.get(name) if window.count == len(window.updates) else None
        if course is None:
            state = self._states[start]
            course = window.run(make(start), start, state, inquiry.original, goes_on=True)
        self.trials.append(Trial(name, start, course, self._first_spike(name, course, start)))
        return self.trials[-1]

    def _first_spike(self, name: str, course: BranchCourse, start: int) -> int | None:
        """The first update with one, in the held-out loss or in the training loss."""
        inquiry, onsets = self._inquiry, []
        read = np.flatnonzero(~np.isnan(course.held_out))
        # These two change what is trained on, so the loss may step as they begin.
        is_settling = name in (SHUFFLE, ONE_MODE)
        if not is_settling:
            if left := inquiry.left(course):
                onsets.append(left.onset - 1)
            later = rises(course.held_out[read], inquiry.spike.threshold)
            if inquiry.of_held_out and later:
                onsets.append(int(read[later.onset]) - 1)
        start += _SETTLING if is_settling else 0
        played = start + np.flatnonzero(np.isfinite(course.loss[start:]))
        for jump in jumps_in(course.loss[played]):
            if jump.kind != "drop" and (jump.end or len(played)) - jump.first_sign > _BRIEF:
                onsets.append(int(played[jump.start]))
        return min(onsets, default=None)
