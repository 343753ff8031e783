"""The first check: from the same state, do the tapes give the script's own weights?"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainmem.learner.batches import private_copy
from trainmem.measure.tapes.calls import RecordedCall
from trainmem.measure.tapes.containers import held_tensors, sample_of
from trainmem.measure.tapes.proving.verdict import ReplayVerdict, agreed
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.replaying.replay import RecordedUpdate, TapeReplay
from trainmem.privacy import error_text
from trainmem.state.carriers import Key
from trainmem.state.checksums import checksums
from trainmem.state.compare import distance, relative_distance
from trainmem.state.ranks import gathered, rank_and_count
from trainmem.state.values import has_data, tensors
from trainmem.stats import rounding
from trainmem.stats.tolerances import ROUNDING, TOO_NOISY

Samples = dict[Key, Tensor]
_SAMPLED = ("weights", "buffers", "average")
_NOISY_REPLAYS = 3


class _CarrierGap(NamedTuple):
    """After one update, as parts of the script's own change in that carrier."""

    carrier: str
    gap: float  # between the script and the nearest replay
    noise: float  # between the replays

    @property
    def exceeds(self) -> bool:
        return self.gap > rounding.limit_of_noise(self.carrier, self.noise, ROUNDING)

    @property
    def is_large(self) -> bool:
        return self.exceeds and rounding.is_large(self.gap)


@dataclass
class RerunCourse:
    """What one run through the updates left."""

    marks: list[Samples] = field(default_factory=list)  # after each update
    end: dict[Key, str] = field(default_factory=dict)  # checksums at the last mark
    gaps: list[tuple[RecordedCall, float]] = field(
        default_factory=list
    )  # to the script's own results
    in_first_update: int = 0  # how many of those come before the first step
    # Of a long recording's later updates, some: by the mark's call, its update and its checksums.
    later_marks: dict[RecordedCall, tuple[int, dict[Key, str]]] = field(default_factory=dict)

    def forget(self, marks: list[RecordedCall]) -> None:
        """Those of the last update."""
        if self.later_marks:
            for mark in marks:
                self.later_marks.pop(mark, None)
        else:
            del self.marks[-len(marks) :]
            self.end = {}

    def mark(self, holdings: Holdings, *, last: bool = False) -> None:
        values = holdings.read()
        self.marks.append(samples(values))
        if last:
            kept = [key for key in values if key.carrier in (*_SAMPLED, "optimizer", "scaler")]
            self.end = dict(zip(kept, checksums([values[key] for key in kept]), strict=True))


def sampled_checksums(holdings: Holdings, keys: Collection[Key] | None = None) -> dict[Key, str]:
    by_key = samples(holdings.read())
    kept = [key for key in by_key if keys is None or key in keys]
    return dict(zip(kept, checksums([by_key[key] for key in kept]), strict=True))


def samples(values: dict[Key, Any]) -> Samples:
    by_key = {}
    for key in (key for key in values if key.carrier in _SAMPLED):
        floats = [t for t in tensors(values[key]) if t.is_floating_point() and has_data(t)]
        if floats:
            by_key[key] = torch.cat([sample_of(tensor) for tensor in floats])
    return by_key


@dataclass
class Rerun:
    holdings: Holdings
    replay: TapeReplay
    updates: Sequence[RecordedUpdate]
    rewind: Callable[[], None]
    script: RerunCourse
    was_exact: bool = False

    def check(self) -> ReplayVerdict:
        try:
            courses = [self._course()]
        except Exception as error:
            if rank_and_count()[1] > 1 or isinstance(error, torch.OutOfMemoryError):
                raise  # the other ranks are waiting in a collective
            line = self._following(self._last).line
            return ReplayVerdict("no", f"The replay failed at {line}: {error_text(error)}.", line)
        self.was_exact = all(gathered(self._is_exact(courses[0])))
        if self.was_exact:
            count = len(self.updates)
            return ReplayVerdict(
                "yes", f"Replayed, {count} updates gave the script's state bit for bit."
            )
        courses += [self._course() for _ in range(_NOISY_REPLAYS - 1)]
        return agreed(self._judge(courses))

    def _course(self) -> RerunCourse:
        course = RerunCourse()
        self._last: RecordedCall | None = None
        self.rewind()
        self._start = samples(self.holdings.read())
        count = sum(call.kind == "mark" for call in self._calls())

        def after(call: RecordedCall, result: Any) -> None:
            self._last = call
            if call.kind == "mark":
                course.mark(self.holdings, last=len(course.marks) + 1 == count)
            elif call.kind == "step":
                course.in_first_update = course.in_first_update or len(course.gaps)
            elif call.sample is not None:
                gap = relative_distance(call.sample, sample_of(held_tensors(result)[0]))
                course.gaps.append((call, math.inf if gap is None else gap))

        for update in self.updates:
            batch = private_copy(update, torch.device("cpu"))
            self.replay.step(None, batch, own_rng=True, after=after)
        return course

    def _calls(self) -> list[RecordedCall]:
        return [call for u in self.updates for call in (*u.tape.calls, *u.tape.tail)]

    def _following(self, call: RecordedCall | None) -> RecordedCall:
        calls = self._calls()
        later = calls[calls.index(call) + 1 :] if call else calls
        return next((later_call for later_call in later if later_call.location), calls[0])

    def _is_exact(self, course: RerunCourse) -> bool:
        same_end = all(course.end.get(key) == value for key, value in self.script.end.items())
        pairs = zip(course.marks, self.script.marks, strict=True)
        return same_end and not any(gap for pair in pairs for gap in _gaps(*pair).values())

    def _judge(self, courses: list[RerunCourse]) -> ReplayVerdict:
        first = courses[0]
        suspect = agreed(self._first_pass(first))
        rows = [self._at_mark(index, courses) for index in range(len(self.script.marks))]
        if suspect.faithful == "no":
            return suspect
        noises = [max(entry.noise for entry in row) for row in rows]
        has_noise = any(noises)
        excesses = []
        for row in rows:
            # Chance excuses no gap without noise, and nothing comes after the last to clear it.
            settles = not has_noise or row is rows[-1]
            excesses.append({e.carrier: settles or e.is_large for e in row if e.exceeds})
        start = rounding.first_beyond_chance(excesses)
        if start is not None and (not has_noise or any(entry.is_large for entry in rows[start])):
            return self._astray(first, start)
        if start is not None or noises[0] > TOO_NOISY:
            return ReplayVerdict(
                "unknown",
                "Two replays from one state differ, as under nondeterministic kernels, and by too "
                "much to compare them with the script. Try "
                "torch.use_deterministic_algorithms(True).",
            )
        has_gap = any(entry.gap for row in rows for entry in row)
        if any(gathered(not (has_noise or has_gap))):
            return self._astray(first, len(rows) - 1)  # in values that were not sampled
        count = len(self.updates)
        return ReplayVerdict(
            "yes", f"Replayed, {count} updates gave the script's state up to rounding."
        )

    def _first_pass(self, course: RerunCourse) -> ReplayVerdict:
        """Before the first step the state is the script's own, and rounding has not grown."""
        for call, gap in course.gaps[: course.in_first_update]:
            assert call.sample is not None
            dtypes = [call.sample.dtype, *(dtype for _, dtype in call.autocast)]
            steps = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
            if steps and gap > rounding.limit_of_precision(steps):
                return ReplayVerdict(
                    "no",
                    f"From the same state and data, {call.line} gave another result in the replay. "
                    "It reads something that is in no snapshot, such as a list, a global variable "
                    "or an unseeded generator; keep that in a buffer of the module.",
                    call.line,
                )
        return ReplayVerdict("yes")

    def _at_mark(self, index: int, courses: list[RerunCourse]) -> list[_CarrierGap]:
        script = self.script.marks[index]
        marks = [course.marks[index] for course in courses]
        pairs = [
            (script, self._start),
            *((script, mark) for mark in marks),
            *combinations(marks, 2),
        ]
        of_ranks = gathered([_gaps(*pair) for pair in pairs])
        rows = []
        for carrier in _SAMPLED:
            moved, *sizes = (
                math.hypot(
                    *(gap for gaps in alike for k, gap in gaps.items() if k.carrier == carrier)
                )
                for alike in zip(*of_ranks, strict=True)
            )
            parts = [size / moved if moved else math.inf if size else 0.0 for size in sizes]
            gap, noise = min(parts[: len(marks)]), max(parts[len(marks) :])
            rows.append(_CarrierGap(carrier, gap, noise))
        return rows

    def _astray(self, course: RerunCourse, index: int) -> ReplayVerdict:
        gaps = _gaps(course.marks[index], self.script.marks[index])
        differing = [key for key, value in self.script.end.items() if course.end.get(key) != value]
        worst = max(gaps, key=gaps.__getitem__) if any(gaps.values()) else [*differing, *gaps][0]
        calls = self._calls()
        before = calls[: [at for at, call in enumerate(calls) if call.kind == "mark"][index]]
        earlier = set(map(id, before))
        astray = (call for call, gap in course.gaps if gap > ROUNDING and id(call) in earlier)
        call = next(astray, None) or [call for call in before if call.kind == "step"][-1]
        update = next(t.update for t in self.replay.tapes if call in (*t.calls, *t.tail))
        return ReplayVerdict(
            "no",
            f"The replay leaves the script's course at {call.line}, in update {update}, and "
            f"{worst.path} differs. Near that line the script changes its state in a way that no "
            "tape sees, such as through NumPy, a hook that counts, or a layer that it adds.",
            call.line,
        )


def _gaps(first: Samples, second: Samples) -> dict[Key, float]:
    """A module that the recording touches late is in the later samples only."""
    gaps = {key: distance(first[key], second[key]) for key in first if key in second}
    return {key: math.inf if gap is None or math.isnan(gap) else gap for key, gap in gaps.items()}
