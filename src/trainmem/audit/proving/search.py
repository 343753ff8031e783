"""Find a least set of suspects whose repair makes the runs agree, in few runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trainmem.launch.budget import OutOfRuns

MOST_TRIALS = 30
_KEPT_FOR_PROOF = 0.27  # of the trials; a small set with nothing proved in it helps nobody
_SMALL = 4  # more values of one object than this are first tried as a group

Unit = tuple[str, ...]  # suspects that are put back together or not at all


@dataclass(frozen=True)
class TrialResult:
    agrees: bool
    changed: frozenset[str]  # the suspects whose repair changed anything
    known: bool = True  # False if the run timed out, which shows neither


@dataclass
class Search:
    attempt: Callable[[list[Unit]], list[TrialResult]]  # makes one run for each set
    parent_of: Callable[[str], str] = lambda name: ""
    width: int = 1  # runs that cost no more time than one
    runs_left: int = MOST_TRIALS  # in the budget, which `attempt` enforces
    tried: dict[frozenset[str], TrialResult] = field(default_factory=dict)
    trials: int = 0
    _best: list[Unit] = field(default_factory=list)  # the least set so far that agrees

    def _try_all(self, sets: Iterable[Sequence[Unit]]) -> None:
        flat = dict.fromkeys(map(names_of, sets))
        new = [names for names in flat if names and frozenset(names) not in self.tried]
        if new and self.trials >= MOST_TRIALS:
            raise OutOfRuns
        new = new[: max(1, self.runs_left - self.trials)]
        for names, outcome in zip(new, self.attempt(new), strict=True):
            self.trials += 1
            self.tried[frozenset(names)] = self.tried[outcome.changed] = outcome  # the same run

    def _agrees(self, units: Sequence[Unit]) -> bool:
        """If so, `units` without those that changed nothing becomes the best set."""
        if not units:
            return False  # the resume as it is
        self._try_all([units])
        outcome = self.tried[frozenset(names_of(units))]
        if agrees := outcome.agrees and bool(outcome.changed):
            needed = (tuple(name for name in unit if name in outcome.changed) for unit in units)
            self._best = [unit for unit in needed if unit]
        return agrees

    def least(self, candidates: Iterable[list[str]]) -> list[Unit] | None:
        """Shrink the first candidate set that agrees. In each, likelier suspects come first."""
        cleared: set[str] = set()
        with suppress(OutOfRuns):
            for candidate in candidates:
                if self._agrees([(name,) for name in candidate]):
                    self._best = sorted(self._grouped(), key=cleared.issuperset)
                    self._try_alone([unit for unit in self._best if not cleared.issuperset(unit)])
                    self._leave_out()
                    self._split_groups()
                    break
                cleared.update(candidate)
        return self._best or None

    def is_needed(self, unit: Unit) -> bool:
        """Was a run seen to differ that had all the rest put back?"""
        rest = set(names_of(self._best)) - set(unit)
        differing = (
            names for names, outcome in self.tried.items() if outcome.known and not outcome.agrees
        )
        return not rest or any(rest <= names and names.isdisjoint(unit) for names in differing)

    def _grouped(self) -> list[Unit]:
        by_parent = defaultdict(list)
        for name in names_of(self._best):
            by_parent[self.parent_of(name) or name].append(name)
        units: dict[str, Unit] = {name: (name,) for name in names_of(self._best)}
        for names in by_parent.values():
            if len(names) > _SMALL:
                units |= dict.fromkeys(names, tuple(names))
        return list(dict.fromkeys(units.values()))

    def _try_alone(self, fresh: list[Unit]) -> None:
        """Most faults come alone."""
        if len(self._best) == 2 and self.width > 1:
            self._try_all([unit] for unit in fresh)
        while fresh and len(self._best) > 1 and not self._is_late():
            tried = fresh[: 1 if len(fresh) <= 3 or fresh == self._best else len(fresh) // 2]
            fresh = list(self._best) if self._agrees(tried) else fresh[len(tried) :]

    def _leave_out(self) -> None:
        size = max(1, len(self._best) // 2)
        while True:
            best = self._best
            late = self._is_late()
            size = 1 if late else size
            rests = [best[: max(0, end - size)] + best[end:] for end in range(len(best), 0, -size)]
            rests = rests[::-1] if late else rests  # then the likeliest are tested first
            for index, rest in enumerate(rests):
                if size == 1:  # at the end each of these is needed anyway
                    self._try_all(rests[index : index + self.width])
                if self._agrees(rest) or self._is_late() != late:
                    size = max(1, min(size, len(self._best) // 2))
                    break
            else:
                if size == 1:
                    return
                size //= 2

    def _is_late(self) -> bool:
        most = min(MOST_TRIALS, self.runs_left)
        return self.trials >= most - int(_KEPT_FOR_PROOF * most)

    def _split_groups(self) -> None:
        """Halve each group while one half is enough. A large one that needs both stays a group."""
        whole: set[Unit] = set()
        while group := next((u for u in self._best if len(u) > 1 and u not in whole), None):
            rest = [unit for unit in self._best if unit != group]
            middle = len(group) // 2
            if any(self._agrees([*rest, half]) for half in (group[:middle], group[middle:])):
                continue
            if len(group) > 2 * _SMALL:
                whole.add(group)
            else:
                self._best = rest + [(name,) for name in group]
                self._leave_out()


def names_of(units: Iterable[Unit]) -> Unit:
    return tuple(name for unit in units for name in unit)
