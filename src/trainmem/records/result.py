"""What a comparison of two checkpoints, or of two records, found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Section
from trainmem.report.tables import table_text

_SHOWN = 200  # differences on the page


@dataclass(frozen=True)
class ReportedDifference:
    carrier: str
    path: str
    a: str = ""  # the value, or one element of it, on each side
    b: str = ""
    element: str = ""
    distance: float | None = None  # L2, where both sides are numbers of one shape
    kind: str = "value"  # or "dtype", "shape", "absent", or "unread" for a damaged file


@dataclass(frozen=True, repr=False)
class Diff(BaseResult):
    kind: str  # "checkpoints" or "records"
    a: str
    b: str
    finding: Finding
    differences: list[ReportedDifference]
    absent: list[str]  # carriers that neither side holds
    carriers: list[dict[str, Any]] = field(default_factory=list)  # checkpoints: sizes by carrier
    first_step: int | None = None
    carrier: str | None = None  # records: the one that diverges first, if it can be singled out
    settings: list[dict[str, Any]] = field(default_factory=list)  # records: those that differ
    notes: list[str] = field(default_factory=list)
    tolerance: float = 0.0
    ranks: list[int] = field(default_factory=list)  # records: those on which it begins

    @property
    def equal(self) -> bool:
        return not self.differences

    @property
    def first_rank(self) -> int | None:
        return min(self.ranks, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "equal": self.equal, **asdict(self), "first_rank": self.first_rank}

    def _title(self) -> str:
        return f"Two {self.kind} compared"

    def _findings_and_cautions(self) -> tuple[list[Finding], list[str]]:
        detail = "Whatever of these the run uses is not compared here."
        absent = Finding("What does neither hold?", f"{', '.join(self.absent)}.", detail)
        return [self.finding, absent] if self.absent else [self.finding], self.notes

    def _sections(self, most: int) -> list[Section]:
        tables = {"By carrier": self.carriers, "Settings that differ": self.settings}
        if self.kind == "checkpoints":
            count = len(self.differences)
            shown = _some_of_each_carrier(self.differences, most)
            title = "Differences" if len(shown) == count else f"{len(shown)} of {count} differences"
            tables[title] = [
                {
                    "carrier": d.carrier,
                    "path": d.path + d.element,
                    "kind": d.kind,
                    "A": d.a,
                    "B": d.b,
                }
                for d in shown
            ]
        return [Section(title, table=pd.DataFrame(rows)) for title, rows in tables.items() if rows]

    def sections(self) -> list[Section]:
        return self._sections(_SHOWN)

    def _footer(self) -> str:
        return "".join(f"\n\n{s.title}:\n{table_text(s.table)}" for s in self._sections(8))

    def _page_settings(self) -> dict[str, str]:
        return {"A": self.a, "B": self.b}


def _some_of_each_carrier(
    differences: list[ReportedDifference], most: int
) -> list[ReportedDifference]:
    """The cause, such as a cursor, would otherwise be lost among the weights that it changed."""
    seen: Counter[str] = Counter()
    turns = []
    for index, difference in enumerate(differences):
        turns.append((seen[difference.carrier], index))
        seen[difference.carrier] += 1
    chosen = sorted(index for _, index in sorted(turns)[: max(most, len(seen))])
    return [differences[index] for index in chosen]
