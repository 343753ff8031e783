"""What a watched run reported, and where two runs part."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]

# A difference counts once it reaches one of these. They are in the order of cause and effect.
OBSERVED = ("batches", "weights", "buffers", "averages")
_FIELDS = ("batches", "rng", "schedule", "skipped", "weights", "buffers", "averages")


@dataclass
class Run:
    folder: str
    events: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    status: int | None = None  # None if the audit ended it
    hung: bool = False
    output: str = ""

    def first(self, event: str) -> dict[str, Any]:
        return self.events[event][0] if self.events[event] else {}

    @property
    def rows(self) -> list[Row]:
        """One for each update after the save, or after the load."""
        return self.events["row"]

    @property
    def anchor(self) -> dict[str, Any]:
        return self.first("anchor")

    @property
    def failed(self) -> bool:
        return self.hung or bool(self.status)

    @property
    def averages(self) -> list[str]:
        return self.rows[-1]["moving"] if self.rows else []


@dataclass(frozen=True)
class Parting:
    index: int  # of the first row that differs
    what: tuple[str, ...]  # observed fields, or "shorter" or "longer"


def differing_fields(ours: Row, theirs: Row, averages: list[str]) -> Iterator[str]:
    for name in _FIELDS:
        if name != "averages":
            if ours[name] != theirs[name]:
                yield name
            continue
        mine, other = ours.get(name, {}), theirs.get(name, {})
        # Of several routes to an average, one may lead to a loaded checkpoint's stale copy.
        agrees: dict[str, bool] = defaultdict(bool)
        for route in mine.keys() & other.keys() & set(averages):
            agrees[route.rpartition("#")[0]] |= mine[route] == other[route]
        if not all(agrees.values()):
            yield name


def rows_part(reference: list[Row], rows: list[Row], averages: list[str]) -> Parting | None:
    for index, pair in enumerate(zip(reference, rows, strict=False)):
        if what := tuple(f for f in differing_fields(*pair, averages) if f in OBSERVED):
            return Parting(index, what)
    return None


def parting(reference: Run, run: Run) -> Parting | None:
    ours, theirs = len(reference.rows), len(run.rows)
    if found := rows_part(reference.rows, run.rows, reference.averages):
        return found
    if ours != theirs:
        return Parting(min(ours, theirs), ("shorter" if theirs < ours else "longer",))
    return None


def fields_that_differ(reference: Run, run: Run) -> list[str]:
    """Every field that ever differs, the earliest first."""
    pairs = zip(reference.rows, run.rows, strict=False)
    found = (name for pair in pairs for name in differing_fields(*pair, reference.averages))
    return list(dict.fromkeys(found))


def join(reference: Run, resumed: Run) -> tuple[list[Any] | None, list[Any] | None]:
    """In each run, the place from which both go through the same lines to their next update."""
    found: tuple[list[Any] | None, list[Any] | None] = (None, None)
    backwards = (reversed(run.anchor["lines"]) for run in (reference, resumed))
    for ours, theirs in zip(*backwards, strict=False):
        if ours[:2] != theirs[:2]:
            break
        found = (ours, theirs)
    return found
