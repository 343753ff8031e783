"""A table and a manifest that print as findings, and are saved as a run folder."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trainmem.files import write_atomically
from trainmem.measure.results import folder
from trainmem.measure.results.capture import faithfulness, with_faithfulness
from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Page, Section, listing, wrapped
from trainmem.report.tables import csv_text, short_table_text


class Report(BaseResult):
    """Prints, saves and plots. `frame` has the raw measurements, `summary` their intervals."""

    def __init__(self, frame: pd.DataFrame, manifest: dict[str, Any]) -> None:
        self.frame, self.manifest = frame, manifest

    @property
    @abstractmethod
    def summary(self) -> pd.DataFrame: ...

    @abstractmethod
    def findings(self) -> list[Finding]: ...

    @abstractmethod
    def cautions(self) -> list[str]: ...

    @abstractmethod
    def settings(self) -> dict[str, object]: ...

    @abstractmethod
    def brief(self) -> pd.DataFrame:
        """The main part of the summary."""

    def main_figures(self) -> tuple[pd.DataFrame, str] | None:
        """Its main figures as `name`, `mean`, `low` and `high`, and what they are of."""
        return None

    def _findings_and_cautions(self) -> tuple[list[Finding], list[str]]:
        capture = self.manifest.get("capture")
        if capture is None:
            return self.findings(), self.cautions()
        if not self._holds:
            return [faithfulness(capture)], []
        return with_faithfulness(self.findings(), capture), [*self.cautions(), *capture["remarks"]]

    @property
    def _holds(self) -> bool:
        return bool(self.manifest.get("capture", {}).get("faithful") != "no")

    def _footer(self) -> str:
        if not self._holds:
            return ""
        table = self._printed_table()
        if not (legend := self._legend()):
            return f"\n\n{short_table_text(table)}"
        said = [name for name in ("unit", "n") if name in table and table[name].nunique() == 1]
        return f"\n\n{short_table_text(table.drop(columns=said))}\n{wrapped(legend)}"

    def _printed_table(self) -> pd.DataFrame:
        return self.brief()

    def _legend(self) -> str:
        """Printed below the table, in place of the columns `unit` and `n`."""
        return ""

    def page(self) -> Page:
        page = super().page()
        return page if self._holds else replace(page, sections=(), passed=False)

    def _page_settings(self) -> dict[str, object]:
        return self.settings()

    def save(self, path: str | Path) -> Path:
        """Write a run folder, which `trainmem.load` reads back."""
        folder.check_replaceable(Path(path))
        self.write(Path(path))
        return Path(path)

    def write(self, path: Path) -> None:
        folder.write_data(path, self.manifest, self.stored_tables())
        self.write_derived(path)

    def write_derived(self, path: Path) -> None:
        self.report(path)  # first, since the page shows that the summary beside it is ours
        write_atomically(path / folder.SUMMARY, csv_text(self.summary))

    def stored_tables(self) -> dict[str, pd.DataFrame]:
        return {folder.MEASUREMENTS: self.frame}

    def to_dict(self) -> dict[str, Any]:
        findings, cautions = self._findings_and_cautions()
        capture = {}
        if "capture" in self.manifest:
            recorded = dict(self.manifest["capture"])
            capture = {"updates_spent": recorded.pop("updates_spent", None), "capture": recorded}
        return {
            "measurement": self.manifest["measurement"],
            **capture,
            "findings": [vars(finding) for finding in findings],
            "cautions": cautions,
            "summary": self.summary.to_dict("records"),
        }


class Unmeasured(Report):
    """What is left of a measurement whose replay is not the script's own step."""

    title = "Not measured"

    @property
    def summary(self) -> pd.DataFrame:
        return pd.DataFrame(columns=["mean", "low", "high"])

    def findings(self) -> list[Finding]:
        return [faithfulness(self.manifest["capture"])]

    def cautions(self) -> list[str]:
        return []

    def settings(self) -> dict[str, object]:
        return {"versions": listing(self.manifest["versions"])}

    def brief(self) -> pd.DataFrame:
        return self.summary

    def sections(self) -> list[Section]:
        return []
