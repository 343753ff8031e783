"""What every result of `sa` has in common: findings, one table and some figures."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Section

if TYPE_CHECKING:  # pandas and matplotlib are slow to import, and a simulation needs neither
    from matplotlib.figure import Figure

FORMAT = 1
Rows = list[dict[str, Any]]
Figures = list[tuple["Figure", str]]


def point_text(point: Any) -> str:
    numbers = [f"{round(float(value), 6) + 0.0:.4g}" for value in np.atleast_1d(point)]
    more = ", …" if len(numbers) > 8 else ""
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers[:8])}{more})"


class ApproximationResult(BaseResult):
    """A finding in plain words, then a table; as text, as JSON or as a page."""

    cautions: list[str]

    @abstractmethod
    def _statements(self) -> list[tuple[str, str, str]]:
        """Each finding's question, answer and detail."""

    @abstractmethod
    def _numbers(self) -> dict[str, Any]: ...

    @abstractmethod
    def _figures(self) -> Figures: ...

    def _rows(self) -> Rows:
        return []

    @property
    def findings(self) -> list[Finding]:
        return [Finding(*statement) for statement in self._statements()]

    @property
    def frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self._rows())

    def _findings_and_cautions(self) -> tuple[Sequence[Finding], Sequence[str]]:
        return self.findings, self.cautions

    def _footer(self) -> str:
        from trainmem.report.tables import table_text

        return f"\n\n{table_text(self.frame)}" if self._rows() else ""

    def sections(self) -> list[Section]:
        table = self.frame if self._rows() else None
        return [Section("Evidence", figures=self._figures(), table=table)]

    def to_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {
            "format": FORMAT,
            "findings": findings,
            "cautions": self.cautions,
            **self._numbers(),
        }
