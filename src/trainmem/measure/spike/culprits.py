"""Find the least set of updates without which there is no spike."""

from collections.abc import Callable

import numpy as np

from trainmem.measure.spike.courses import BranchCourse, Intervention, Window
from trainmem.stats.spikes import Spike, outlying

LOOK_BACK = 8  # updates before the onset; a first moment has all but forgotten earlier ones
_MOST_CULPRITS = 6
_RANKED = 4  # suspects that are each left out alone
_AFTERMATH = 3  # updates that must follow, or leaving one out only ends the window sooner
_UNUSUAL = 4  # robust deviations of a batch's loss or gradient


class CulpritSearch:
    """`rerun` trains a branch, and `left` gives the spike that a course still has."""

    def __init__(
        self,
        window: Window,
        original: BranchCourse,
        spike: Spike,
        rerun: Callable[[Intervention], BranchCourse],
        left: Callable[[BranchCourse], Spike | None],
    ) -> None:
        self._window, self._original, self._spike = window, original, spike
        self._rerun, self._left = rerun, left
        self.without: dict[frozenset[int], BranchCourse] = {}
        self.innocent: list[int] = []  # they stand out, but not for an earlier state

    def left_out(self, updates: list[int]) -> BranchCourse:
        if (key := frozenset(updates)) not in self.without:
            self.without[key] = self._rerun(Intervention(skip=key))
        return self.without[key]

    def one(self) -> list[int]:
        suspects = self._suspects(self._original, self._spike)[:_RANKED]
        cures = [(at, size) for at, size in suspects if self._removes([at])]
        return [at for at, size in cures if size > _UNUSUAL and self._is_bad(at)][:1]

    def several(self) -> list[int]:
        """Leave out what stands out at each rise that remains, then put back what is not needed."""
        chosen: list[int] = []
        course = self._original
        while (left := self._left(course)) is not None:
            standing_out = (at for at, size in self._suspects(course, left) if size > _UNUSUAL)
            bad = next(filter(self._is_bad, standing_out), None)
            if bad is None or len(chosen) == _MOST_CULPRITS:
                return []
            chosen.append(bad)
            course = self.left_out(chosen)
        for update in list(chosen):
            if (rest := [other for other in chosen if other != update]) and self._removes(rest):
                chosen = rest
        return sorted(chosen) if self._removes(chosen) else []

    def _is_bad(self, at: int) -> bool:
        """In a run that is losing its stability, an ordinary batch has a large gradient too."""
        calm = max(3, self._spike.onset - 1)
        usual = (self._original.loss[:calm], self._original.gradient[:calm])
        pairs = zip(usual, self._window.first_with(at), strict=True)
        if any(outlying(np.append(curve, figure), calm)[-1] > _UNUSUAL for curve, figure in pairs):
            return True
        self.innocent += [at] if at not in self.innocent else []
        return False

    def _removes(self, updates: list[int]) -> bool:
        is_judged = max(updates) + _AFTERMATH < self._window.count
        return self._left(self.left_out(updates)) is None and is_judged

    def _suspects(self, course: BranchCourse, spike: Spike) -> list[tuple[int, float]]:
        """With how unusual each is, the likeliest first. Later updates are only its victims."""
        first = max(0, spike.onset - 1 - LOOK_BACK, self._spike.onset - 1 - LOOK_BACK)
        calm = self._spike.onset - 1
        unusual = np.fmax(*(outlying(curve, calm) for curve in (course.gradient, course.loss)))
        moves = outlying(course.gradient, calm)
        played = ~np.isnan(course.gradient)
        recent = [at for at in range(first, min(spike.crossing + 1, len(played))) if played[at]]

        def rank(at: int) -> tuple[bool, bool, float]:
            is_huge = at < spike.crossing and moves[at] > _UNUSUAL
            return is_huge, at < spike.onset, unusual[at] + 2 * (at == spike.onset - 1)

        return [(at, float(unusual[at])) for at in sorted(recent, key=rank, reverse=True)]
