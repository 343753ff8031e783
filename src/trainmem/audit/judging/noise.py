"""Judge a resume when runs do not round alike: against the gap between two resumes.

All of them replay the reference's gradients, so that each gap is that of one update alone.
"""

import base64
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from trainmem.audit.judging.divergence import FIELDS, Divergence, differing_fields, in_length
from trainmem.audit.running.runs import Run
from trainmem.script.events import Recorded, Replayed
from trainmem.script.protocol import SKETCH

# A gap counts if it is this many times the largest that two resumes showed.
_MARGIN = {"gradients": 4, "buffers": 4, "averages": 4, "weights": 3}
# Now and then a rounding flips a ReLU or a maximum, and one update's gradients jump. So a gap
# must also come at once, come again, or be this large a part of the tensors' norm.
_LARGE = 0.05
TOO_NOISY = 0.25 / _MARGIN["gradients"]  # other dropout masks would go unnoticed
_CHECKSUMS = FIELDS[:4]


class Gap(NamedTuple):
    place: tuple[int, str, int]  # the rank, the kind, and the number within the kind
    gap: float
    size: float
    slack: float
    sketch: np.ndarray

    @property
    def kind(self) -> str:
        return self.place[1]


def _gaps(run: Run, index: int) -> Iterator[Gap]:
    for rank, events in run.by_rank(Replayed).items():
        event, seen = events[index], Counter[str]()
        sketches = np.frombuffer(base64.b64decode(event.sketches), "<f4").reshape(-1, SKETCH)
        for at, kind in enumerate(event.kinds):
            seen[kind] += 1
            place = (rank, kind, seen[kind])
            yield Gap(place, event.gaps[at], event.sizes[at], event.slack[at], sketches[at])


def window_of(run: Run) -> int:
    """The number of update records whose gradients this training run has kept on every rank."""
    if not run.on_all_ranks(Recorded):
        return 0
    return min(len(run.updates), *(own[-1].updates for own in run.by_rank(Recorded).values()))


@dataclass
class WithinNoise:
    reference: Run  # the one that recorded the gradients
    averages: list[str]
    floor: dict[tuple[int, str, int], float] = field(default_factory=dict)
    relative: dict[str, float] = field(default_factory=dict)  # the largest noise of each kind
    stable: tuple[str, ...] = ()  # the checksums on which two resumes agree

    @property
    def window(self) -> int:
        return window_of(self.reference)

    @property
    def whole(self) -> bool:
        """Does the window reach the end of training?"""
        return self.reference.ended and self.window == len(self.reference.updates)

    @property
    def settings(self) -> dict[str, Any]:
        paths = sorted({access_path.rpartition("#")[0] for access_path in self.averages})
        return {"replay": self.window, "limit": self.window, "ends": self.whole, "averages": paths}

    def _count(self, run: Run) -> int:
        return min(self.window, len(run.updates))

    def measure(self, first: Run, second: Run) -> None:
        """Take the noise from two resumes that were given the same."""
        self.floor, self.relative = defaultdict(float), dict.fromkeys(_MARGIN, 0.0)
        for index in range(min(map(self._count, (first, second)))):
            for a, b in zip(_gaps(first, index), _gaps(second, index), strict=True):
                apart = float(np.linalg.norm(a.sketch.astype(float) - b.sketch))
                if math.isfinite(apart):
                    relative = apart / a.size if a.size else 0.0
                    # Rounding in a step goes by the weight's own last bit, and elsewhere by size.
                    noise = apart if a.kind == "weights" else relative
                    self.floor[a.place] = max(self.floor[a.place], noise)
                    self.relative[a.kind] = max(self.relative[a.kind], relative)
        pairs = zip(first.updates, second.updates, strict=False)
        unstable = {name for pair in pairs for name in differing_fields(*pair, [])}
        self.stable = tuple(name for name in _CHECKSUMS if name not in unstable)

    @property
    def step_is_noisy(self) -> bool:
        return self.relative["weights"] > 0

    def _limit(self, gap: Gap) -> float:
        if gap.kind == "weights" and not self.step_is_noisy:
            return 0.0
        scale = 1.0 if gap.kind == "weights" else gap.size
        return max(_MARGIN[gap.kind] * self.floor[gap.place] * scale, gap.slack)

    def _excess(self, run: Run, index: int) -> dict[str, bool]:
        """The kinds whose gap is above the noise, and whether that alone settles it."""
        gaps, found = list(_gaps(run, index)), dict[str, bool]()
        exact = not self.step_is_noisy and not any(g.gap for g in gaps if g.kind == "buffers")
        for gap in gaps:
            if gap.gap > (limit := self._limit(gap)):
                large = gap.gap > (10 * limit if gap.kind == "weights" else _LARGE * gap.size)
                sure = large or not index or (gap.kind == "averages" and exact)
                found[gap.kind] = found.get(gap.kind, False) or sure
        # A noisy step can hide a wrong learning rate, which its checksum still shows.
        ours, theirs = self.reference.updates[index], run.updates[index]
        if self.step_is_noisy and "schedule" in self.stable and ours.schedule != theirs.schedule:
            found["weights"] = True
        return found

    def _first(self, excess: list[dict[str, bool]]) -> Divergence | None:
        for index, found in enumerate(excess):
            again = [kind for later in excess[index + 1 : index + 3] for kind in later]
            if any(sure or kind in again for kind, sure in found.items()):
                return Divergence(index, tuple(found))
        return None

    def decided(self) -> Callable[[Run], bool]:
        excess: list[dict[str, bool]] = []

        def differs(run: Run) -> bool:
            excess.extend(self._excess(run, i) for i in range(len(excess), self._count(run)))
            return self._first(excess) is not None

        return differs

    def divergence(self, run: Run) -> Divergence | None:
        found = self._first([self._excess(run, index) for index in range(self._count(run))])
        if found and "batches" in self._checksums(run, found.index):
            return Divergence(found.index, ("batches", *found.what))
        return found or in_length(self.window, len(run.updates) if self.whole else self._count(run))

    def _checksums(self, run: Run, index: int) -> list[str]:
        found = differing_fields(self.reference.updates[index], run.updates[index], [])
        return [name for name in found if name in self.stable]

    def fields(self, run: Run) -> list[str]:
        found = []
        for index in range(self._count(run)):
            kinds = {"weights" if k == "gradients" else k for k in self._excess(run, index)}
            found += [*self._checksums(run, index), *(name for name in FIELDS if name in kinds)]
        return list(dict.fromkeys(found))

    def largest(self, run: Run, index: int) -> float:
        """The largest relative gap at one update."""
        inside = index < self._count(run)
        return max(g.gap / (g.size or 1) for g in _gaps(run, index)) if inside else 0.0

    def lasts(self, run: Run) -> bool:
        """Is the gap more than a small one at the first update, as one flipped rounding gives?"""
        later = (self._excess(run, index) for index in range(1, self._count(run)))
        first = self._excess(run, 0).keys()
        return any(later) or self.largest(run, 0) > _LARGE or not first & {"gradients", "buffers"}
