"""A job's whole life, from its record: its loss and rate, its saves and its resumes."""

from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trainmem.records import log
from trainmem.report.base import BaseResult
from trainmem.report.page import Finding, Page, Section
from trainmem.report.text import counted, sentences
from trainmem.watching.store import Saved, SaveId, Store
from trainmem.watching.verdicts import Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 2000  # of one start's curve
_MOST_TOLD = 5  # resumes; the table has all


class Life(BaseResult):
    title = "The life of a job"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        ranks = log.rank_folders(folder)
        self._record = log.read_record(ranks[min(ranks)])
        stores = [Store(folder, rank) for rank in ranks]
        self.saves: dict[SaveId, Saved] = {}
        for store in reversed(stores):
            self.saves |= {key: each for key, each in store.saves().items() if each.is_written}
        verdicts = {
            start: stores[0].verdicts(start, max(ranks) + 1) for start in self._record.starts
        }
        self.outcomes = [Outcome(start, each) for start, each in sorted(verdicts.items()) if each]
        self.resumes = [outcome for outcome in self.outcomes if outcome.is_resume]

    @cached_property
    def _rows(self) -> pd.DataFrame:
        rows = [
            (row["start"], row["step"], row.get("loss"), next(iter(row.get("lr") or ()), None))
            for row in self._record.rows
        ]
        table = pd.DataFrame(rows, columns=["start", "step", "loss", "lr"])
        return table.assign(
            loss=pd.to_numeric(table["loss"], "coerce"), lr=table["lr"].astype(float)
        )

    @property
    def repeated(self) -> int:
        return int(self._rows["step"].duplicated().sum())

    def _findings_and_cautions(self) -> tuple[list[Finding], list[str]]:
        rows = self._rows
        done = sentences(
            f"It made {counted(len(rows), 'update')} in "
            f"{counted(len(self._record.starts), 'start')}",
            f"and {counted(len(self.saves), 'save')}.",
            f"{self.repeated:,} of those updates had been done before." if self.repeated else "",
        )
        last = f"To update {rows['step'].iloc[-1]:,}." if len(rows) else "It has made no update."
        findings = [self._overall(), Finding("How far has the job got?", last, done)]
        worst_first = sorted(self.outcomes, key=lambda each: (each.restored == "yes", -each.start))
        for outcome in sorted(worst_first[:_MOST_TOLD], key=lambda each: each.start):
            answer, *rest = outcome.lines()
            findings.append(Finding(f"Start {outcome.start}.", answer, "\n".join(rest)))
        torn = self._record.torn
        return findings, [f"{counted(torn, 'line')} of the record was cut short."] if torn else []

    def _overall(self) -> Finding:
        question = "Did every resume restore everything?"
        answers = [outcome.restored for outcome in self.resumes]
        if not all(start.get("watched") for start in self._record.starts.values()):
            return Finding(question, "Not checked.", "Only `trainmem watch` checks resumes.")
        if not answers:
            return Finding(question, "It has not resumed yet.")
        if "no" in answers:
            return Finding(question, f"No: {answers.count('no')} of {len(answers)} lost state.")
        if "unknown" in answers:
            return Finding(
                question, f"Cannot tell for {answers.count('unknown')} of {len(answers)}."
            )
        limit = "Plain variables of the script are not judged; only an audit can do that."
        return Finding(question, "Yes.", limit)

    def page(self) -> Page:
        answers = {outcome.restored for outcome in self.resumes}
        passed = False if "no" in answers else True if answers == {"yes"} else None
        return replace(super().page(), passed=passed)

    def _page_settings(self) -> dict[str, Any]:
        starts = self._record.starts
        return dict(starts[max(starts)]["settings"]) if starts else {}

    def to_dict(self) -> dict[str, Any]:
        findings, cautions = self._findings_and_cautions()
        saves = sorted(self.saves.items())
        return {
            "format": 1,
            "resumes": [outcome.to_dict() for outcome in self.resumes],
            "saves": [{"start": key.start, "step": key.step, "files": s.files} for key, s in saves],
            "started_over": [each.start for each in self.outcomes if not each.is_resume],
            "updates": len(self._rows),
            "repeated_updates": self.repeated,
            "findings": [vars(finding) for finding in findings],
            "cautions": cautions,
        }

    def sections(self) -> list[Section]:
        caption = (
            "Each start has its own colour, so overlaps are updates done twice. Ticks at the "
            "bottom are saves. An upright line is a resume: red if it lost state, dotted if "
            "unknown."
        )
        columns = {"loss": "loss on the first rank", "lr": "learning rate"}
        figures = [
            (
                self._curve(column, name),
                caption if column == "loss" else "Of the first parameter group.",
            )
            for column, name in columns.items()
            if self._rows[column].notna().any()
        ]
        return [Section("Loss and rate", "", figures), Section("Starts", table=self._starts())]

    def _starts(self) -> pd.DataFrame:
        outcomes = {outcome.start: outcome for outcome in self.resumes}
        table = []
        every = self._rows.assign(again=self._rows["step"].duplicated())
        for start, about in sorted(self._record.starts.items()):
            rows, outcome = every[every["start"] == start], outcomes.get(start)
            span = f"{rows['step'].iloc[0]} to {rows['step'].iloc[-1]}" if len(rows) else "none"
            began = datetime.fromtimestamp(about["time"]).isoformat(" ") if "time" in about else ""
            lost = dict.fromkeys(loss["carrier"] for loss in outcome.lost) if outcome else ()
            table.append(
                {
                    **{"start": start, "began": began, "ranks": about.get("ranks", 1)},
                    "updates": span,
                    "done twice": int(rows["again"].sum()),
                    "saves": sum(key.start == start for key in self.saves),
                    **{"restored": outcome.restored if outcome else "", "lost": ", ".join(lost)},
                }
            )
        return pd.DataFrame(table)

    def _curve(self, column: str, name: str) -> "Figure":
        from trainmem.report.style import FAINT, INK, panel

        with panel() as (figure, axes):
            for _, rows in self._rows.groupby("start"):
                means = rows.groupby(np.arange(len(rows)) // (1 + len(rows) // _MOST_POINTS)).mean()
                axes.plot(
                    means["step"], means[column], linewidth=1, marker="." if len(rows) < 3 else ""
                )
            steps = sorted({key.step for key in self.saves})
            axes.plot(
                steps, [0.02] * len(steps), "|", color=INK, transform=axes.get_xaxis_transform()
            )
            styles = {"yes": (FAINT, "-"), "no": ("#c00000", "-"), "unknown": (FAINT, ":")}
            for outcome in (each for each in self.resumes if each.step is not None):
                colour, style = styles[outcome.restored]
                axes.axvline(outcome.step or 0, color=colour, linestyle=style, linewidth=0.8)
            axes.set(xlabel="update", ylabel=name)
        return figure
