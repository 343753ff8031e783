"""Find the updates that cause a spike, where its damage is, and what cures it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainmem.measure.spike.courses import BranchCourse, Intervention, Window
from trainmem.measure.spike.result import AS_IT_IS, CLIP, HOLD, ROLL_BACK, SKIP
from trainmem.state.carriers import Key
from trainmem.state.optimizers import FIRST_MOMENTS, SECOND_MOMENTS
from trainmem.state.ranks import gathered
from trainmem.state.snapshot import State
from trainmem.state.values import copied, local, map_leaves, tensors
from trainmem.stats.spikes import Spike, find_spike, outlying, rises

MOST_CULPRITS = 6
_RANKED = 4  # suspects that are each left out alone
_LOOK_BACK = 8  # updates before the onset; a first moment has all but forgotten earlier ones
_AFTERMATH = 3  # updates that must follow, or leaving one out only ends the window sooner
_JUMP = 1.5  # of the rate, from one update to the next
_UNUSUAL = 4  # robust deviations of a batch's loss or gradient
_PARTS = {"first moment": FIRST_MOMENTS, "second moment": SECOND_MOMENTS}


def held_out(course: BranchCourse) -> np.ndarray:
    return course.probe.mean(axis=1)


def _times_as_large(damaged: State, clean: State, keys: list[Key]) -> float:
    """The geometric mean over its values, since a few huge ones would make a plain mean."""
    damaged_tensors, clean_tensors = (
        tensors([state[k] for k in keys if k in clean]) for state in (damaged, clean)
    )
    total, count = 0.0, 0
    for one, other in zip(damaged_tensors, clean_tensors, strict=True):
        logs = local(one).float().abs().log() - local(other).float().abs().log()
        total += float(logs.nan_to_num(0, 0, 0).sum())
        count += int(logs.isfinite().sum())
    return math.exp(sum(gathered(total)) / max(1, sum(gathered(count))))


@dataclass
class Inquiry:
    """Updates and readings go by their index in the window. Reading i comes before update i."""

    window: Window
    courses: dict[str, BranchCourse] = field(default_factory=dict)  # to show, by name
    spike: Spike | None = None
    culprits: list[int] = field(default_factory=list)
    without: dict[frozenset[int], BranchCourse] = field(default_factory=dict)
    excess: dict[str, float] = field(default_factory=dict)  # a moment's size, over that without
    jump: int | None = None  # the update at which the rate jumps
    cause: str = "none"  # or "batches", "rate", "instability" or "unknown"

    def run(self) -> None:
        self.original = self.courses[AS_IT_IS] = self.window.run(Intervention())
        self.spike = find_spike(held_out(self.original), self.original.loss)
        if self.spike is None:
            return
        self._start = max(0, self.spike.onset - 1 - _LOOK_BACK)
        self._state = self.window.run(Intervention(keep=[self._start], stops=True)).states[
            self._start
        ]
        self._search(self.spike)
        if self.culprits:  # what rose before them was drift
            self.spike = self.spike._replace(onset=max(self.spike.onset, self.culprits[0] + 1))
        self._remedies(self.spike)

    def _rerun(self, plan: Intervention) -> BranchCourse:
        return self.window.run(plan, self._start, self._state, self.original)

    def _left_out(self, updates: list[int]) -> BranchCourse:
        if (key := frozenset(updates)) not in self.without:
            self.without[key] = self._rerun(Intervention(skip=key))
        return self.without[key]

    def _left(self, course: BranchCourse) -> Spike | None:
        assert self.spike is not None
        return rises(held_out(course), self.spike.threshold)

    def _suspects(self, course: BranchCourse, spike: Spike) -> list[tuple[int, float]]:
        """With how unusual each is, the likeliest first. Later updates are only its victims."""
        first = max(self._start, spike.onset - 1 - _LOOK_BACK)
        calm = self.spike.onset - 1 if self.spike else 0
        unusual = np.fmax(*(outlying(curve, calm) for curve in (course.gradient, course.loss)))
        moves = outlying(course.gradient, calm)
        played = ~np.isnan(course.rate) | np.isinf(course.gradient)  # a scaler may have skipped it
        recent = [at for at in range(first, min(spike.crossing + 1, len(played))) if played[at]]

        def rank(at: int) -> tuple[bool, bool, float]:
            is_huge = at < spike.crossing and moves[at] > _UNUSUAL
            return is_huge, at < spike.onset, unusual[at] + 2 * (at == spike.onset - 1)

        return [(at, float(unusual[at])) for at in sorted(recent, key=rank, reverse=True)]

    def _search(self, spike: Spike) -> None:
        suspects = self._suspects(self.original, spike)[:_RANKED]
        cures = [(at, size) for at, size in suspects if self._removes([at])]
        self.jump = self._rate_jump(spike)
        unusual = [at for at, size in cures if size > _UNUSUAL]
        if unusual:
            self.culprits = unusual[:1]
        elif self.jump is not None and self._is_cured_by_the_old_rate(self.jump):
            self.cause = "rate"
            return
        elif len(cures) > 1:  # any small change avoids it, so no batch is special
            self.cause = "instability"
            return
        else:
            self.culprits = [cures[0][0]] if cures else self._least_set(spike)
        self.cause = "batches" if self.culprits else "unknown"

    def _removes(self, updates: list[int]) -> bool:
        is_judged = max(updates) + _AFTERMATH < len(self.window.updates)
        return self._left(self._left_out(updates)) is None and is_judged

    def _least_set(self, spike: Spike) -> list[int]:
        """Leave out what stands out at each rise that remains, then put back what is not needed."""
        chosen: list[int] = []
        course = self.original
        while (left := self._left(course)) is not None:
            standing_out = [at for at, size in self._suspects(course, left) if size > _UNUSUAL]
            if not standing_out or len(chosen) == MOST_CULPRITS:
                return []
            chosen.append(standing_out[0])
            course = self._left_out(chosen)
        for update in list(chosen):
            if (rest := [other for other in chosen if other != update]) and self._removes(rest):
                chosen = rest
        return sorted(chosen) if self._removes(chosen) else []

    def _rate_jump(self, spike: Spike) -> int | None:
        rates = self.original.rate
        recent = range(max(1, self._start), min(spike.crossing + 1, len(rates)))
        return next((at for at in recent if rates[at] > _JUMP * rates[at - 1] > 0), None)

    def _is_cured_by_the_old_rate(self, jump: int) -> bool:
        rates = self.original.rate
        factors = {
            at: min(1.0, rates[jump - 1] / rates[at])
            for at in range(jump, len(rates))
            if rates[at] > 0
        }
        self.courses[HOLD] = self._rerun(Intervention(rates=factors))
        return self._left(self.courses[HOLD]) is None

    def _remedies(self, spike: Spike) -> None:
        count = len(self.window.updates)
        noticed = min(spike.peak, spike.onset + _LOOK_BACK, count)
        after = self.culprits[-1] + 1 if self.culprits else None
        # One more pass over the spike itself gives the states that the other branches start from.
        kept = self._kept(Intervention(keep=[noticed, *([after] if after else [])]))
        calm = self.original.gradient[: max(1, spike.onset - 1)]
        self.clip = 1.5 * float(np.median(calm))
        self.noticed = noticed
        if self.culprits:
            self.courses[SKIP] = self._left_out(self.culprits)
        first = self.culprits[0] if self.culprits else spike.onset - 1
        if noticed < count:
            self.courses[ROLL_BACK] = self._rerun(
                Intervention(skip=range(first, max(noticed, after or 0)))
            )
        self.courses[CLIP] = self._rerun(Intervention(clip=self.clip))
        if noticed < count:
            for name, keys in self._parts(kept[noticed]):
                zeroed = {
                    key: map_leaves(lambda x: x.zero_(), copied(kept[noticed][key])) for key in keys
                }
                state = State({**kept[noticed], **zeroed})
                self.courses[f"reset the {name}"] = self.window.run(
                    Intervention(), noticed, state, self.original
                )
        if after:
            self._transplants(
                after, kept[after], self._kept(Intervention(self.culprits, keep=[after]))[after]
            )

    def _kept(self, plan: Intervention) -> dict[int, State]:
        return self._rerun(replace(plan, stops=True)).states

    def _parts(self, state: State) -> Iterator[tuple[str, list[Key]]]:
        for name, slots in _PARTS.items():
            if keys := [key for key in state.only("optimizer") if key.slot in slots]:
                yield name, keys

    def _transplants(self, reading: int, damaged: State, clean: State) -> None:
        """The run without the culprits, but with one part of the state as they left it."""
        parts: dict[str, list[Any]] = {"weights": list(damaged.only(("weights", "buffers")))}
        parts |= self._parts(damaged)
        for name, keys in parts.items():
            if name in _PARTS:
                self.excess[name] = _times_as_large(damaged, clean, keys)
            # Without the second moment that divides it, the first would do far more than it did.
            scale = parts.get("second moment", []) if name == "first moment" else []
            state = clean.take_keys([*keys, *scale], source=damaged)
            course = self.window.run(Intervention(), reading, state, self.courses[SKIP])
            self.courses[f"damage in the {name}"] = course
