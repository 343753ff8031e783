"""Where a run first differs from the reference, by the checksums of their updates."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from trainmem.audit.running.runs import Run
from trainmem.script.events import Started, Update

# A difference counts once it reaches one of these. They are in the order of cause and effect.
OBSERVED = ("batches", "weights", "buffers", "averages")
FIELDS = ("batches", "rng", "schedule", "skipped", "weights", "buffers", "averages")


@dataclass(frozen=True)
class Divergence:
    index: int  # of the first update record that differs
    what: tuple[str, ...]  # observed fields, or "shorter" or "longer"


class Judge(Protocol):
    """Decides whether a resume agrees with the reference."""

    @property
    def settings(self) -> dict[str, Any]:
        """What the resume's plan needs for that."""

    def decided(self) -> Callable[[Run], bool]:
        """A test of whether one running resume is already known to differ."""

    def divergence(self, run: Run) -> Divergence | None: ...

    def fields(self, run: Run) -> list[str]:
        """Every one of `FIELDS` that ever differs, the earliest first."""


@dataclass(frozen=True)
class BitForBit:
    reference: Run

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def decided(self) -> Callable[[Run], bool]:
        scan = Scan(self.reference.updates, self.reference.averages)
        return lambda run: scan(run.updates) is not None

    def divergence(self, run: Run) -> Divergence | None:
        found = Scan(self.reference.updates, self.reference.averages)(run.updates)
        return found or in_length(len(self.reference.updates), len(run.updates))

    def fields(self, run: Run) -> list[str]:
        pairs = zip(self.reference.updates, run.updates, strict=False)
        found = (
            name for pair in pairs for name in differing_fields(*pair, self.reference.averages)
        )
        return list(dict.fromkeys(found))


@dataclass
class Scan:
    """Finds the first update that differs in a growing list, looking at each only once."""

    reference: list[Update]
    averages: list[str]
    _agreed: int = 0

    def __call__(self, updates: list[Update]) -> Divergence | None:
        for index in range(self._agreed, min(len(self.reference), len(updates))):
            found = differing_fields(self.reference[index], updates[index], self.averages)
            if what := tuple(name for name in found if name in OBSERVED):
                return Divergence(index, what)
            self._agreed = index + 1
        return None


def in_length(ours: int, theirs: int) -> Divergence | None:
    if ours == theirs:
        return None
    return Divergence(min(ours, theirs), ("shorter" if theirs < ours else "longer",))


def differing_fields(ours: Update, theirs: Update, averages: list[str]) -> Iterator[str]:
    yield from (name for name in FIELDS[:-1] if getattr(ours, name) != getattr(theirs, name))
    # Of several access paths to an average, one may lead to a loaded checkpoint's stale copy.
    agrees: dict[str, bool] = defaultdict(bool)
    for access_path in ours.averages.keys() & theirs.averages.keys() & set(averages):
        agrees[access_path.rpartition("#")[0]] |= (
            ours.averages[access_path] == theirs.averages[access_path]
        )
    if not all(agrees.values()):
        yield "averages"


def update_of(reference: Run, divergence: Divergence) -> int:
    updates = reference.updates
    inside = divergence.index < len(updates)
    return updates[divergence.index].update if inside else updates[-1].update + 1


class Unrepeated:
    """Finds the update at which a second training run differs from the first, and in what."""

    def __init__(self, reference: Run) -> None:
        self._reference, self._updates = reference, reference.early + reference.updates
        self._scan = Scan(self._updates, reference.averages)

    def __call__(
        self, repeat: Run, *, finished: bool = False
    ) -> tuple[int, tuple[str, ...]] | None:
        started = self._reference.by_rank(Started)
        if any(
            own[:1] != started.get(rank, own)[:1] for rank, own in repeat.by_rank(Started).items()
        ):
            return 1, ("initial weights",)
        ours, theirs = self._updates, repeat.early + repeat.updates
        if found := self._scan(theirs):
            drawn = ours[found.index].rng != theirs[found.index].rng
            return ours[found.index].update, found.what + ("rng",) * drawn
        # A save by the clock falls elsewhere in the second run, and moves its bound with it.
        if (
            finished
            and len(repeat.early) == len(self._reference.early)
            and len(ours) != len(theirs)
        ):
            return ours[min(len(ours), len(theirs)) - 1].update + 1, ("length",)
        return None
