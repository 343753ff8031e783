"""The result of `tomography`."""

from functools import cached_property

import pandas as pd

from trainmem.measure.results.result import ComparedRows, Result, number
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import curve_plot, dot_plot

ENOUGH_R2 = 0.95
MOST_PLOTTED = 12
_KEYS = ["term", "lag", "other_lag", "pair", "metric"]
_QUESTION = "How far back does the history matter?"


class TomographyResult(Result):
    measurement, value, title = "tomography", "value", "Tomography"

    @property
    def metric(self) -> str:
        return next(iter(self.noise_floor))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Every term. For `r2`, the slots from lag 0 to `lag` are the predictors."""
        return self.summarised(self.frame, _KEYS, "value")

    def _term(self, term: str, unused: list[str]) -> pd.DataFrame:
        return (
            self.summary[self.summary["term"] == term]
            .drop(columns=["term", *unused])
            .reset_index(drop=True)
        )

    @property
    def effects(self) -> pd.DataFrame:
        """The root mean square effect on the probe's probabilities of the choice at each lag."""
        return self._term("effect", ["other_lag", "pair", "noise_floor"])

    @property
    def interactions(self) -> pd.DataFrame:
        return self._term("interaction", ["pair", "noise_floor"])

    @property
    def order_effects(self) -> pd.DataFrame:
        """The distance between XY and YX in the last two slots."""
        return self._term("order", ["lag", "other_lag"])

    @property
    def depth(self) -> int | None:
        """The fewest last slots that predict a held-out sequence with R² ≥ 0.95, else all slots."""
        if self.unsound(self.frame):
            return None
        largest = max(self.effects["mean"].max(), self.interactions["mean"].max())
        if largest <= self.resolution(self.metric):
            return 0
        return self._depth_by("mean")

    def _depth_by(self, column: str) -> int:
        scores = self._term("r2", [])
        return int(min(scores.loc[scores[column] >= ENOUGH_R2, "lag"], default=len(scores) - 1)) + 1

    def brief(self) -> pd.DataFrame:
        table = self.summary[self.summary["metric"].isin(["rms", "r2", self.metric])]
        smaller = self.summary[self.summary["term"] == "interaction"].sort_values("mean").index[:-3]
        return table.drop(index=smaller, columns="noise_floor")

    def compared(self) -> ComparedRows:
        rows = self.frame[self.frame["term"] == "effect"]
        return ComparedRows(
            rows.assign(lag=rows["lag"].map("lag {:g}".format)), ["lag"], "value", "effect"
        )

    def findings(self) -> list[Finding]:
        limits = (
            "Effects and interactions are root mean squares, so they are never negative, and the "
            f"depth depends on how long each history is. {self.scope()}"
        )
        last = limits_finding(limits)
        if reason := self.unsound(self.frame):
            return [Finding(_QUESTION, "No verdict.", f"That is because {reason}."), last]
        orders = self._in_metric(self.order_effects)
        top = orders.loc[orders["mean"].idxmax()]
        margin = max(self.margin(self.metric) or 0, self.resolution(self.metric))
        answer = (
            "Yes."
            if top["low"] > margin
            else "Not to a degree that matters."
            if (orders["high"] <= margin).all()
            else "Cannot tell."
        )
        detail = (
            f"Swapping {top['pair']} in the last two slots moves the predictions most: by "
            f"{self.phrase(top, signed=False)} in {self.metric}."
        )
        return [
            Finding(_QUESTION, *self._depth()),
            Finding("Does the order matter?", answer, detail),
            last,
        ]

    def _depth(self) -> tuple[str, str]:
        effects, slots = self.effects["mean"], len(self.effects)
        if self.depth == 0:
            return (
                "Not at all.",
                "No slot, and no pair of slots, moves the predictions beyond rounding and noise.",
            )
        detail = (
            f"The choice in the last slot moves the outputs by {number(effects.iloc[0], False)}, "
            "and "
            f"that in the first by {number(effects.iloc[-1], False)}. The largest interaction is "
            f"{number(self.interactions['mean'].max(), False)}."
        )
        fewest, most = self._depth_by("high"), self._depth_by("low")
        if fewest != most:
            detail += f" The intervals of R² allow a depth from {fewest} to {most}."
        if self.depth != 1:
            detail += (
                " The weights alone give such a depth, as under plain SGD, so it is no sign of "
                "hidden state; backflow's transplant condition tests for that."
            )
        if self._sampled and not (self._term("r2", [])["mean"] >= ENOUGH_R2).any():
            return "Cannot tell: the sample is too small to predict the outcome.", detail
        if self.depth == slots:
            return f"Back to the first of the {slots} slots, and perhaps further.", detail
        return f"The last {self.depth} of {slots} slots predict the outcome.", detail

    @property
    def _sampled(self) -> bool:
        settings = self.manifest["settings"]
        return bool(
            0 < (settings["sample"] or 0) < len(self.manifest["phases"]) ** settings["slots"]
        )

    def own_cautions(self) -> list[str]:
        sampled = (
            "The design is a fixed random sample of the sequences, so higher-order terms leak "
            "into these, and small ones come out too large."
        )
        return [sampled] * self._sampled

    def sections(self) -> list[Section]:
        band = f"The band is the 95% interval over {self.unit}s."
        effects = curve_plot(
            self.effects, "lag", None, ("Effect of the choice", "lag (0 is the last slot)", "rms")
        )
        effects.axes[0].set_ylim(bottom=0)
        scores = self._term("r2", [])
        depth = curve_plot(
            scores.assign(lag=scores["lag"] + 1),
            "lag",
            None,
            ("Memory depth", "last slots used", "held-out R²"),
        )
        depth.axes[0].axhline(ENOUGH_R2, color="0.5", linewidth=0.8)
        figures = [
            (effects, band),
            (depth, "The depth is where the curve reaches the line at 0.95."),
        ]
        for term, metric, title, name in (
            ("interaction", "rms", "Largest interactions", "lags {1} × {2}"),
            ("order", self.metric, "Order effects", "{3}"),
        ):
            rows = self.frame[(self.frame["term"] == term) & (self.frame["metric"] == metric)]
            groups = sorted(rows.groupby(_KEYS), key=lambda group: -group[1]["value"].mean())
            lines = {
                name.format(*k): (self.units(g, "value"), self.estimate(g, "value"))
                for k, g in groups[:MOST_PLOTTED]
            }
            figures.append(
                (
                    dot_plot(lines, title, metric, self.noise_floor.get(metric, 0)),
                    f"Each dot is one {self.unit}.",
                )
            )
        return [
            Section("The measurement", "", figures),
            Section("Effects by lag", table=self.effects),
            Section("R² from the last slots", table=self._term("r2", ["other_lag", "pair"])),
            Section("Interactions", table=self.interactions),
            Section("Order effects", table=self.order_effects),
            self.controls_section(),
        ]
