"""Judge a resume when runs do not round alike: against the gap between two resumes.

All of them replay the reference's gradients, so that each gap is that of one update alone.
"""

import base64
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trainmem.audit.judging.divergence import carriers_of, differences, in_length, is_stale_gradient
from trainmem.launch.events import Compared, Recorded, Replayed, Update
from trainmem.launch.plans import RepairPlan
from trainmem.launch.protocol import SKETCH
from trainmem.launch.runs import Run
from trainmem.state.divergence import (
    BATCH,
    BUFFERS,
    RNG,
    SCHEDULE,
    SKIPPED,
    WEIGHTS,
    Divergence,
    average_path,
    first_divergence,
)
from trainmem.stats import rounding, tolerances

Place = tuple[int, str, int]  # the rank, the carrier, and the number within the carrier
_NOT_ROUNDED = (BATCH, RNG, SCHEDULE, SKIPPED)  # the checksums that rounding need not reach
# Compared past the replay too, if they are stable.
_TO_THE_END = (BATCH, SCHEDULE, WEIGHTS, BUFFERS)


class Gap(NamedTuple):
    place: Place
    distance: float
    size: float
    slack: float
    sketch: np.ndarray

    @property
    def carrier(self) -> str:
        return self.place[1]


class Excess(NamedTuple):
    """What is above the noise in one update."""

    carriers: dict[str, bool]  # for each, whether that alone settles it
    is_kink: bool  # it looks like a ReLU that rounding has flipped


def _gaps(run: Run, index: int) -> Iterator[Gap]:
    for rank, events in run.by_rank(Replayed).items():
        event = events[index]
        seen = Counter[str]()
        sketches = np.frombuffer(base64.b64decode(event.sketches), "<f4").reshape(-1, SKETCH)
        for at, carrier in enumerate(event.carriers):
            seen[carrier] += 1
            place = (rank, carrier, seen[carrier])
            yield Gap(place, event.gaps[at], event.sizes[at], event.slack[at], sketches[at])


def window_of(run: Run) -> int:
    """The number of update records whose gradients this training run has kept on every rank."""
    if not run.on_all_ranks(Recorded):
        return 0
    kept = (events[-1].updates for events in run.by_rank(Recorded).values())
    return min(len(run.updates), *kept)


@dataclass(frozen=True)
class RoundingNoise:
    """How far two resumes are apart that were given the same."""

    floor: dict[Place, float] = field(default_factory=dict)
    relative: dict[str, float] = field(default_factory=dict)  # the largest, by carrier
    stable: tuple[str, ...] = ()  # the checksums on which they agree
    same_length: bool = True
    in_the_loss: float = 0.0  # the largest relative gap

    @property
    def largest(self) -> float:
        return max(self.relative.values())

    @property
    def in_the_step(self) -> bool:
        """Do equal gradients give other weights, as under stochastic rounding?"""
        return self.relative["weights"] > 0


def noise_between(first: Run, second: Run, window: int) -> RoundingNoise:
    floor: dict[Place, float] = defaultdict(float)
    relative = dict.fromkeys(tolerances.TIMES_THE_NOISE, 0.0)
    for index in range(min(window, len(first.updates), len(second.updates))):
        for gap, other in zip(_gaps(first, index), _gaps(second, index), strict=True):
            apart = float(np.linalg.norm(gap.sketch.astype(float) - other.sketch))
            if math.isfinite(apart):
                part = apart / gap.size if gap.size else 0.0
                # Rounding in a step goes by the weight's own last bit, and elsewhere by size.
                floor[gap.place] = max(
                    floor[gap.place], apart if gap.carrier == "weights" else part
                )
                relative[gap.carrier] = max(relative[gap.carrier], part)
    pairs = list(zip(first.updates, second.updates, strict=False))
    unstable = {name for pair in pairs for name in differences(*pair)}
    # The replay makes the weights equal, so they are free of noise only if nothing else has any.
    names = _NOT_ROUNDED if any(relative.values()) else (*_NOT_ROUNDED, WEIGHTS, BUFFERS)
    stable = tuple(name for name in names if name not in unstable)
    same_length = len(first.updates) == len(second.updates)
    loss_gaps = filter(math.isfinite, (_loss_gap(*pair) for pair in pairs[:window]))
    return RoundingNoise(floor, relative, stable, same_length, max(loss_gaps, default=0.0))


def _loss_gap(first: Update, second: Update) -> float:
    if not first.loss or second.loss is None:
        return math.nan
    return abs(second.loss / first.loss - 1)


@dataclass(frozen=True)
class WithinNoise:
    reference: Run  # the one that recorded the gradients
    averages: list[str]
    noise: RoundingNoise = field(default_factory=RoundingNoise)
    in_brief: bool = False  # compare only the replayed updates

    @property
    def window(self) -> int:
        return window_of(self.reference)

    def adapted(self, plan: RepairPlan) -> RepairPlan:
        averages = sorted(set(map(average_path, self.averages)))
        if self.in_brief:
            plan = replace(plan, baseline=replace(plan.baseline, updates=self.window, ends=False))
        return replace(plan, replay=self.window, averages=averages)

    def early_stop(self) -> Callable[[Run], bool]:
        excesses: list[Excess] = []
        seen = 0

        def differs(run: Run) -> bool:
            nonlocal seen
            new = range(len(excesses), self._replayed(run))
            excesses.extend(self._excess(run, index) for index in new)
            late = self._past_the_replay(run, seen)
            seen = len(run.updates)
            return (self._first_beyond_chance(excesses) or late) is not None

        return differs

    def divergence(self, run: Run) -> Divergence | None:
        excesses = [self._excess(run, index) for index in range(self._replayed(run))]
        if first := self._first_beyond_chance(excesses):
            if BATCH in self._stable_differences(run, first.index):
                return Divergence(first.index, (BATCH, *first.names))
            return first
        if late := self._past_the_replay(run):
            return late
        if self.in_brief:
            return in_length(self.window, self._replayed(run))
        if self.noise.same_length or len(run.updates) < self.window:
            return in_length(len(self.reference.updates), len(run.updates))
        return None

    def _past_the_replay(self, run: Run, start: int = 0) -> Divergence | None:
        """Noise grows there, but does not reach what two resumes agree on to the end."""
        indices = range(max(start, self.window), min(len(self.reference.updates), len(run.updates)))
        if not indices:
            return None
        # One that differs from the first update on has been seen to have no effect.
        compared = set(_TO_THE_END) - set(self._stable_differences(run, 0))
        names = (compared.intersection(self._stable_differences(run, index)) for index in indices)
        return first_divergence(names, indices.start)

    def carriers(self, run: Run) -> list[str]:
        carriers = []
        for index in range(self._replayed(run)):
            carriers += carriers_of(self._stable_differences(run, index))
            # Other gradients are what other weights look like under the replay.
            excess = self._excess(run, index).carriers
            carriers += ["weights" if carrier == "gradients" else carrier for carrier in excess]
        if late := self._past_the_replay(run):
            carriers += carriers_of(late.names)
        return list(dict.fromkeys(carriers))

    def differs_at_once(self, run: Run) -> bool:
        """In its weights, after a first step with the reference's gradients."""
        gaps = _gaps(run, 0) if self._replayed(run) else ()
        return any(gap.carrier == "weights" and gap.distance > gap.slack for gap in gaps)

    def largest_gap(self, run: Run, index: int) -> float:
        """At one update, as a part of the tensors' norm."""
        if index >= self._replayed(run):
            return 0.0
        return max(gap.distance / (gap.size or 1) for gap in _gaps(run, index))

    def may_be_one_rounding(self, run: Run) -> bool:
        """Is there only a small gap, at the first update, as one flipped ReLU would give?"""
        later = any(self._excess(run, i).carriers for i in range(1, self._replayed(run)))
        in_a_pass = bool(self._excess(run, 0).carriers.keys() & {"gradients", "buffers"})
        return in_a_pass and not later and not rounding.is_large(self.largest_gap(run, 0))

    def _replayed(self, run: Run) -> int:
        return min(self.window, len(run.updates))

    def _stable_differences(self, run: Run, index: int) -> list[str]:
        names = differences(self.reference.updates[index], run.updates[index])
        return [name for name in names if name in self.noise.stable]

    def _limit(self, gap: Gap) -> float:
        if gap.carrier == "weights" and not self.noise.in_the_step:
            return 0.0
        scale = 1.0 if gap.carrier == "weights" else gap.size
        floor = self.noise.floor.get(gap.place, 0.0) * scale
        return rounding.limit_of_noise(gap.carrier, floor, gap.slack)

    def _excess(self, run: Run, index: int) -> Excess:
        gaps = list(_gaps(run, index))
        # An average of equal weights and buffers has no rounding of its own.
        inputs_equal = not self.noise.in_the_step and not any(
            gap.distance for gap in gaps if gap.carrier == "buffers"
        )
        excess: dict[str, bool] = {}
        for gap in gaps:
            if gap.distance > (limit := self._limit(gap)):
                if gap.carrier == "weights":
                    large = gap.distance > tolerances.LARGE_FOR_WEIGHTS * limit
                else:
                    large = rounding.is_large(gap.distance, gap.size)
                settles = large or (gap.carrier == "average" and inputs_equal)
                excess[gap.carrier] = excess.get(gap.carrier, False) or settles
        # A noisy step can hide a wrong learning rate, which its checksum still shows.
        if self.noise.in_the_step and SCHEDULE in self._stable_differences(run, index):
            excess["weights"] = True
        is_kink = excess.keys() == {"gradients"} and self._looks_like_a_kink(run, index, gaps)
        return Excess(excess, is_kink)

    def _looks_like_a_kink(self, run: Run, index: int, gaps: list[Gap]) -> bool:
        """A flipped ReLU makes the gradients jump, and leaves the loss where it was."""
        limit = rounding.limit_of_noise("gradients", self.noise.in_the_loss, 0.0)
        loss_gap = _loss_gap(self.reference.updates[index], run.updates[index])
        if not (limit and loss_gap <= limit) or BATCH in self._stable_differences(run, index):
            return False
        suspects = run.suspects(Compared).values()
        gradients = (suspect for suspect in suspects if suspect.carrier == "gradients")
        if index == 0 and not all(is_stale_gradient(s, self.reference, run) for s in gradients):
            return False  # lost gradients look just the same
        return all(
            rounding.may_be_a_kink(gap.distance / gap.size, self._limit(gap) / gap.size)
            for gap in gaps
            if gap.carrier == "gradients" and gap.size
        )

    def _first_beyond_chance(self, excesses: list[Excess]) -> Divergence | None:
        kinks = sum(excess.is_kink for excess in excesses)
        kinks_count = rounding.are_too_many_kinks(kinks, self.window)
        counted = [e.carriers if kinks_count or not e.is_kink else {} for e in excesses]
        index = rounding.first_beyond_chance(counted)
        if index is None:
            return None
        return Divergence(index, tuple(f"{carrier}:model" for carrier in counted[index]))
