"""The result of a study: one result for each cell, and what they say together."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trainmem.measure.backflow.result import BackflowResult
from trainmem.measure.reading import published_study
from trainmem.measure.reading.registry import RESULTS
from trainmem.measure.results.folder import DIAGNOSTICS
from trainmem.measure.results.report import Report
from trainmem.measure.results.result import Result
from trainmem.report.page import Finding, Section, answer_alone, limits_finding, listing
from trainmem.report.plots import dot_plot
from trainmem.report.text import counted, listed
from trainmem.stats.intervals import NO_VERDICT, Estimate

KEYS = ["data", "model", "optimizer", "regime", "stage"]
FEW_CELLS = 12  # up to this many are named and drawn one by one

_BACKFLOW = {
    "amplifies": "Back-flow",
    "attenuates": "The branches drew closer",
    "negligible": "No change beyond the margin",
    "inconclusive": "Cannot tell",
    NO_VERDICT: "No verdict",
}
_TITLES = {
    "carry": ("Back-flow: training as it is", "Right of zero, B drove the branches apart."),
    "transplant": ("Hidden state alone", "Equal weights; only hidden state differs."),
    "equalize": ("Without the hidden difference", "Both branches get the same hidden state."),
    "reset": ("After a reset", "Both branches get fresh optimizer state."),
}


class StudyResult(Report):
    def __init__(
        self, frame: pd.DataFrame, manifest: dict[str, Any], diagnostics: pd.DataFrame | None = None
    ) -> None:
        super().__init__(frame, manifest)
        self.diagnostics = diagnostics
        self._keys = pd.DataFrame([cell["key"] for cell in manifest["cells"]])
        self._varying = [key for key in KEYS if self._keys[key].nunique() > 1] or ["model"]
        self._kind = RESULTS[manifest["settings"]["measurement"]]
        self.title = f"{self._kind.title} ({manifest['name']})"

    def name(self, key: Any) -> str:
        return " / ".join(f"stage {key[k]}" if k == "stage" else key[k] for k in self._varying)

    @cached_property
    def cells(self) -> dict[str, Result]:
        """Each cell as a result of its own, named by what varies in the study."""
        groups = dict(iter(self.frame.groupby(KEYS, sort=False)))
        return {
            self.name(cell["key"]): self._kind(
                groups[tuple(cell["key"][k] for k in KEYS)]
                .drop(columns=KEYS)
                .reset_index(drop=True),
                cell["manifest"],
            )
            for cell in self.manifest["cells"]
        }

    def _stacked(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        keyed = zip(self._keys.to_dict("records"), tables, strict=True)
        return pd.concat([t.assign(**key)[[*KEYS, *t]] for key, t in keyed], ignore_index=True)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return _corrected(self._stacked([cell.summary for cell in self.cells.values()]))

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        tables = [getattr(cell, "contrasts", pd.DataFrame()) for cell in self.cells.values()]
        return _corrected(self._stacked(tables))

    @cached_property
    def _backflows(self) -> dict[str, BackflowResult]:
        return {name: c for name, c in self.cells.items() if isinstance(c, BackflowResult)}

    def _headlines(self, condition: str) -> pd.DataFrame:
        table = self.summary
        return table[
            (table["condition"] == condition) & (table["metric"] == table["metric"].iloc[0])
        ]

    def stored_tables(self) -> dict[str, pd.DataFrame]:
        extra = {} if self.diagnostics is None else {DIAGNOSTICS: self.diagnostics}
        return {**super().stored_tables(), **extra}

    def brief(self) -> pd.DataFrame:
        table = self._stacked([cell.brief() for cell in self.cells.values()])
        if self._backflows:
            corrected = self.summary[self.summary["metric"] == self.summary["metric"].iloc[0]]
            table = table.assign(verdict=corrected["verdict"].to_numpy())
        return table.drop(columns=[key for key in KEYS if key not in self._varying])

    def _printed_table(self) -> pd.DataFrame:
        table = self.brief()
        if not self._backflows:
            return table
        answering = table[table["condition"].isin(["carry", "transplant"])]
        return (answering if len(answering) else table).drop(columns=["d1", "d2"])

    def _legend(self) -> str:
        scopes = {cell._legend() for cell in self.cells.values()}
        return scopes.pop() if len(scopes) == 1 else ""

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "failures": self.manifest["failures"]}

    def findings(self) -> list[Finding]:
        if self._backflows:
            limits = self._limits(next(iter(self.cells.values())).findings()[-1])
            corrected = "Verdicts are corrected for the number of cells (Benjamini–Hochberg)."
            return [self._backflow(), self._hidden(), _followed_by(limits, corrected)]
        by_cell = {name: cell.findings() for name, cell in self.cells.items()}
        first = next(iter(by_cell))
        limits = self._limits(by_cell[first][-1])
        if len({by_cell[n][-1].detail.replace(c.scope(), "") for n, c in self.cells.items()}) > 1:
            whose = f"The figures here are those of {first}; each cell has its own."
            limits = _followed_by(limits, whose)
        shown = slice(-1 if len(by_cell) <= FEW_CELLS else 1)  # the last is the limits
        return [
            *(
                _of_cell(name, finding, is_first=index == 0)
                for name, findings in by_cell.items()
                for index, finding in enumerate(findings[shown])
            ),
            limits,
        ]

    def _limits(self, first: Finding) -> Finding:
        """The first cell's limits, without its counts if the other cells' differ."""
        scopes = [cell.scope() for cell in self.cells.values()]
        if len(set(scopes)) == 1:
            return first
        counts = "The cells differ in their number of models or repeats; see unit and n."
        return limits_finding(first.detail.replace(scopes[0], counts))

    def _named(self, table: pd.DataFrame, signed: bool = True) -> str:
        if len(self.cells) > FEW_CELLS:
            return f"{len(table)} cells"
        rows = {self.name(row): row for row in table.to_dict("records")}
        return "; ".join(
            f"{n}, {self.cells[n].phrase(row, signed=signed)}" for n, row in rows.items()
        )

    def _answer(self, yes: pd.DataFrame, unsure: bool) -> str:
        if not len(yes):
            return "Not shown in any cell." if unsure else "No."
        if len(yes) == len(self.cells):
            return "Yes."
        names = listed(self.name(row) for row in yes.to_dict("records"))
        return (
            f"Yes, for {names}."
            if len(yes) <= 3
            else f"Yes, in {len(yes)} of {len(self.cells)} cells."
        )

    def _backflow(self) -> Finding:
        question, carry = "Does training remember (back-flow)?", self._headlines("carry")
        if not len(carry):
            return Finding(question, "Not measured.", "That takes the carry condition.")
        groups = [
            (words, carry[carry["verdict"] == verdict]) for verdict, words in _BACKFLOW.items()
        ]
        detail = " ".join(f"{words}: {self._named(rows)}." for words, rows in groups if len(rows))
        unsure = carry["verdict"].isin(["inconclusive", NO_VERDICT]).any()
        meaning = (
            f"Δ is how much a common phase B changes the {carry['metric'].iloc[0]} distance "
            "between two branches with different histories."
        )
        cure = ""
        if open_cells := int((carry["verdict"] == "inconclusive").sum()):
            cure = f"More seeds may settle the {counted(open_cells, 'open cell')}: raise --seeds."
        answer = self._answer(groups[0][1], unsure)
        return Finding(question, answer, cure, method=f"{meaning} {detail}")

    def _hidden(self) -> Finding:
        question, rows = "Does hidden state carry the history?", self._headlines("transplant")
        if not len(rows):
            return Finding(question, "Not measured.", "That takes the transplant condition.")
        answers = np.array([cell.hidden_memory for cell in self._backflows.values()], dtype=object)
        answers[(answers == "yes") & (rows["verdict"] != "amplifies").to_numpy()] = "cannot tell"
        groups = [
            (answer, rows[answers == answer]) for answer in ("yes", "no", "cannot tell", NO_VERDICT)
        ]
        detail = " ".join(
            f"{a.capitalize()}: {self._named(members, False)}."
            for a, members in groups
            if len(members)
        )
        meaning = (
            "From equal weights, this is how far hidden state alone moves the predictions apart."
        )
        return Finding(
            question,
            self._answer(groups[0][1], len(groups[1][1]) < len(rows)),
            method=f"{meaning} {detail}",
        )

    def cautions(self) -> list[str]:
        where: dict[str, list[str]] = {}
        for name, cell in self.cells.items():
            for caution in cell.cautions():
                where.setdefault(caution, []).append(name)
        failures = [
            f"{f['cell']} failed and is left out. {f['error']}" for f in self.manifest["failures"]
        ]
        return failures + [f"In {', '.join(names)}: {caution}" for caution, names in where.items()]

    def _by_cell(self, condition: str) -> tuple[Any, str]:
        title, caption = _TITLES[condition]
        first, table = next(iter(self.cells.values())), self._headlines(condition)
        floor, axis = table["noise_floor"].max(), f"Δ in {first.metric}"
        if len(self.cells) > FEW_CELLS:
            by = "regime" if "regime" in self._varying else self._varying[-1]
            groups = {
                str(name): rows["mean"].to_numpy() for name, rows in table.groupby(by, sort=False)
            }
            lines = {name: (means, Estimate(means.mean())) for name, means in groups.items()}
            return dot_plot(lines, title, axis, floor), f"{caption} Each dot is one cell's mean."
        by_cell = {name: cell.rows(condition) for name, cell in self._backflows.items()}
        lines = {
            n: (self.cells[n].units(r, "delta"), self.cells[n].estimate(r, "delta"))
            for n, r in by_cell.items()
        }
        return dot_plot(
            lines, title, axis, floor
        ), f"{caption} Each dot is one {first.unit}; bars are 95% intervals."

    def sections(self) -> list[Section]:
        constant = [key for key in KEYS if key not in self._varying]
        tables = [Section("Summary", table=self.summary.drop(columns=constant))]
        if len(self.contrasts):
            text = "Paired on the same batches."
            tables.append(Section("Contrasts", text, table=self.contrasts.drop(columns=constant)))
        if not self._backflows:
            shown, brief = list(self.cells.items())[:FEW_CELLS], self.brief()
            if "effect" in brief:
                tables.insert(0, Section("Verdicts", table=brief))
            return [
                *(_figures_of(name, cell) for name, cell in shown),
                *tables,
                self._setups(),
            ]
        figures = [self._by_cell(c) for c in _TITLES if len(self._headlines(c))]
        published = published_study.sections(
            self.manifest["cells"], self._backflows, self.diagnostics
        )
        return [Section("The measurement", "", figures), *published, *tables, self._setups()]

    def _setups(self) -> Section:
        table = pd.DataFrame(
            {
                "cell": name,
                "noise floor": cell.noise_floor[next(iter(cell.noise_floor))],
                **{
                    key: cell.settings()[key]
                    for key in ("learner", "histories", "phases", "engine")
                },
            }
            for name, cell in self.cells.items()
        )
        text = (
            "The noise floor comes from each cell's controls: the probe read twice, and a "
            "placebo. It should be 0."
        )
        return Section("Cells and their controls", text, table=table)

    def settings(self) -> dict[str, object]:
        cells = self.manifest["cells"]
        hashes = {
            kind: {k: v for cell in cells for k, v in cell[kind].items()}
            for kind in ("data", "code")
        }
        settings = {
            **self.manifest["settings"],
            **{f"{kind} fingerprints": digests for kind, digests in hashes.items()},
            "ran on": cells[0]["manifest"]["device"],
            "versions": self.manifest["versions"],
        }
        return {name: listing(value) for name, value in settings.items() if value}


def _followed_by(limits: Finding, sentence: str) -> Finding:
    return limits_finding(f"{limits.detail} {sentence}")


def _figures_of(name: str, cell: Result) -> Section:
    """The captions name the cell, since the page takes the first figure out of its section."""
    figures = cell.sections()[0].figures[:2]
    return Section(name, "", [(figure, f"{name}: {caption}") for figure, caption in figures])


def _of_cell(name: str, finding: Finding, *, is_first: bool) -> Finding:
    """Of each cell, only the first answer is printed. The page has the rest."""
    named = replace(finding, question=f"{name}: {finding.question}")
    return answer_alone(named) if is_first else replace(named, is_method=True)


def _corrected(table: pd.DataFrame) -> pd.DataFrame:
    """Benjamini–Hochberg within each metric. An effect that does not survive it is inconclusive."""
    from scipy.stats import false_discovery_control

    if "p" not in table or not len(table):
        return table
    tested = table[table["p"].notna() & (table["verdict"] != NO_VERDICT)]
    table = table.assign(q=tested.groupby("metric")["p"].transform(false_discovery_control))
    lost = table["verdict"].isin(["amplifies", "attenuates"]) & (table["q"] > 0.05)
    return table.assign(verdict=table["verdict"].mask(lost, "inconclusive"))
