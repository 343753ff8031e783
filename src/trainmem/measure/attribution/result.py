"""The result of `attribute`."""

from functools import cached_property

import numpy as np
import pandas as pd

from trainmem.measure.results.result import ComparedRows, Result, number
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import dot_plot
from trainmem.report.tables import MOST_ROWS

MOST_PLOTTED = 20
_NO_LEADER = "No one carrier is shown to hold the largest share."
_QUESTION = "Where does the memory live?"


class AttributionResult(Result):
    measurement, value, title = "attribute", "share", "Attribution"

    @cached_property
    def _rows(self) -> dict[tuple[str, str, str], pd.DataFrame]:
        """Each player over the same repeats, so that the mean shares sum to the mean distance."""
        frame, keys = self.frame, ["seed", "repeat", "metric"]
        whole = frame["share"].notna().groupby([frame[key] for key in keys]).transform("all")
        repeats = frame.assign(d2=frame["d2"].where(whole)).drop_duplicates(keys)[[*keys, "d2"]]
        rows = {}
        for (carrier, part, metric), of_part in frame.groupby(
            ["carrier", "part", "metric"], sort=False
        ):
            # A player that is listed only where it differs has a share of zero elsewhere.
            full = repeats[repeats["metric"] == metric].merge(
                of_part.drop(columns="d2"), how="left"
            )
            figures = full[["share", "alone", "sampling_error"]].fillna(0).where(full["d2"].notna())
            rows[carrier, part, metric] = full.assign(**figures)
        return rows

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Shares, which can be negative, and the distance that each carrier makes `alone`."""
        return pd.DataFrame(
            {
                **{"carrier": carrier, "part": part, "metric": metric},
                **self.figures_for(rows, "share"),
                "alone": self.estimate(rows, "alone").mean,
                "sampling_error": np.sqrt(
                    rows["sampling_error"].pow(2).mean() / max(1, rows["d2"].count())
                ),
                "noise_floor": self.noise_floor[metric],
                "note": self._note(rows),
            }
            for (carrier, part, metric), rows in self._rows.items()
        )

    @staticmethod
    def _note(rows: pd.DataFrame) -> str:
        if not rows["differs"].any():
            return "same in both branches"
        if rows["share"].notna().any() and not (rows["share"].any() or rows["alone"].any()):
            return "not observed"
        return "unreliable" if rows["unreliable"].any() else ""

    def brief(self) -> pd.DataFrame:
        table = self._in_metric(self.summary)
        unused = [
            name
            for name in ("part", "sampling_error", "noise_floor", "note")
            if not table[name].any()
        ]
        if len(table) > MOST_ROWS:  # only the first are printed
            table = table.sort_values("mean", key=np.abs, ascending=False, kind="stable")
        return table.drop(columns=unused).rename(columns={"mean": "share"})

    def compared(self) -> ComparedRows:
        shares = [
            rows.assign(carrier=_name(carrier, part))
            for (carrier, part, metric), rows in self._rows.items()
            if metric == self.metric
        ]
        return ComparedRows(pd.concat(shares), ["carrier"], "share", f"share in {self.metric}")

    def findings(self) -> list[Finding]:
        limits = (
            "A share says what carried the difference between these two histories through this "
            f"B, not what is good for training. Shares can be negative. {self.scope()}"
        )
        return [
            Finding(_QUESTION, *self._where()),
            limits_finding(limits),
        ]

    def _where(self) -> tuple[str, str]:
        rows = next(rows for key, rows in self._rows.items() if key[2] == self.metric)
        if reason := self.unsound(self.frame) or self.unsound(rows):
            return "No verdict.", f"That is because {reason}."
        total = self.figures_for(rows, "d2")
        if total["mean"] <= self.resolution(self.metric):
            return (
                "Nowhere that this probe shows.",
                "After B the branches' predictions agree, up to rounding and the noise floor.",
            )
        table = self._in_metric(self.summary)
        ranked = table[table["mean"] != 0].sort_values("mean", ascending=False).to_dict("records")
        shares = "; ".join(f"{_name(r['carrier'], r['part'])} {self.phrase(r)}" for r in ranked[:2])
        detail = (
            f"After B the branches are {self.phrase(total, signed=False)} apart in {self.metric}. "
            f"{'The largest shares' if len(ranked) > 2 else 'The shares'}: {shares}."
        )
        if any(row["carrier"] == "schedule" for row in ranked):
            detail += " The schedule's share includes what the optimizer keeps in its groups."
        first = _name(ranked[0]["carrier"], ranked[0]["part"])
        if len(ranked) == 1:
            return f"All of it is in: {first}.", detail
        top, second = (self._rows[r["carrier"], r["part"], self.metric] for r in ranked[:2])
        lead = self.estimate(top.assign(lead=top["share"] - second["share"]), "lead")
        if lead.low > self.noise_floor[self.metric]:
            return f"The largest share is in: {first}.", detail
        if np.isfinite(lead.high):
            detail += f" The lead of {first} is at most {number(lead.high, False)}."
        return _NO_LEADER, detail

    @property
    def is_open(self) -> bool:
        return self._where()[0] == _NO_LEADER

    def doubts(self) -> list[str]:
        doubts = super().doubts()
        if (blown := self.frame[self.frame["unreliable"]]).size:
            doubts.append(
                f"This split is unreliable: in {self._count(blown)} of {self._count(self.frame)} "
                "repeats a mixed state's update was over 3 times the larger branch's, as when one "
                "branch's first moment meets the other's second."
            )
        return doubts

    def sections(self) -> list[Section]:
        in_metric = {key: rows for key, rows in self._rows.items() if key[2] == self.metric}
        largest = sorted(in_metric, key=lambda key: -abs(in_metric[key]["share"].mean()))[
            :MOST_PLOTTED
        ]
        figures = []
        for column, title, caption in (
            ("share", "Shapley shares", "They sum to the distance after B."),
            ("alone", "Each carrier alone", "The distance after B if only this one differed."),
        ):
            lines = {
                _name(*key[:2]): (self.units(rows, column), self.estimate(rows, column))
                for key, rows in in_metric.items()
                if key in largest
            }
            figure = dot_plot(lines, title, self.metric, self.noise_floor[self.metric])
            figures.append((figure, f"{caption} Each dot is one {self.unit}."))
        error = self.summary["sampling_error"].max()
        text = "The shares are exact."
        if error > 0:
            text = (
                "The shares come from sampled orders; the intervals hold that error, at most "
                f"{number(error, False)}."
            )
        return [
            Section("The measurement", "", figures),
            Section("Shares", text, table=self.summary),
            self.controls_section(),
        ]


def _name(carrier: str, part: str) -> str:
    return f"{carrier} ({part})" if part else carrier
