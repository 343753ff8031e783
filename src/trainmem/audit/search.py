"""Finds a least set of suspects whose repair makes the runs agree, in few runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

MOST_TRIALS = 30


@dataclass(frozen=True)
class Outcome:
    agrees: bool
    changed: frozenset[str]  # the suspects whose repair changed anything


class OutOfTrials(Exception):
    pass


@dataclass
class Search:
    attempt: Callable[[tuple[str, ...]], Outcome]
    tried: dict[frozenset[str], Outcome] = field(default_factory=dict)
    trials: int = 0

    def outcome(self, suspects: Iterable[str]) -> Outcome:
        names = tuple(suspects)
        if not names:
            return Outcome(False, frozenset())  # the resume as it is
        if frozenset(names) not in self.tried:
            if self.trials == MOST_TRIALS:
                raise OutOfTrials
            self.trials += 1
            found = self.tried[frozenset(names)] = self.attempt(names)
            self.tried[found.changed] = found  # it was the very same run
        return self.tried[frozenset(names)]

    def least(self, candidates: Iterable[list[str]]) -> list[str] | None:
        """Shrink the first candidate set that agrees. In each, likelier suspects come first.

        Without any one member of the result, a run was seen to differ.
        """
        cleared: set[str] = set()
        try:
            for candidate in candidates:
                outcome = self.outcome(candidate)
                if outcome.agrees and outcome.changed:
                    needed = [name for name in candidate if name in outcome.changed]
                    return self._shrunk(sorted(needed, key=lambda name: name in cleared), cleared)
                cleared.update(candidate)
        except OutOfTrials:
            pass
        return None

    def _shrunk(self, names: list[str], cleared: set[str]) -> list[str]:
        # Most faults come alone.
        fresh = [name for name in names if name not in cleared]
        while fresh and len(names) > 1:
            tried = fresh[: 1 if len(fresh) <= 3 or fresh == names else len(fresh) // 2]
            if self.outcome(tried).agrees:
                names = fresh = tried
            else:
                fresh = fresh[len(tried) :]
        size = max(1, len(names) // 2)
        while True:
            for end in range(len(names), 0, -size):
                rest = names[: max(0, end - size)] + names[end:]
                if (outcome := self.outcome(rest)).agrees:
                    names = [name for name in rest if name in outcome.changed] or rest
                    size = max(1, min(size, len(names) // 2))
                    break
            else:
                if size == 1:
                    return names
                size //= 2
