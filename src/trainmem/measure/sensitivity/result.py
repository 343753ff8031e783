"""The result of `probe_sensitivity`."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from trainmem.measure.results.result import ComparedRows, Result, number
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import dot_plot

_QUESTION = "Is the probe large enough?"


class SensitivityResult(Result):
    measurement, value, title = "probe_sensitivity", "delta", "Probe size"

    @cached_property
    def _subsets(self) -> pd.DataFrame:
        return self.summarised(self.frame, ["metric", "size", "subset"], "delta")

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Δ on the first subset of each size, and its standard deviation over disjoint subsets."""
        grouped = self._subsets.groupby(["metric", "size"], sort=False)["mean"]
        table = self._subsets.assign(
            spread=grouped.transform("std"), subsets=grouped.transform("size")
        )
        return table[table["subset"] == 0].drop(columns="subset").reset_index(drop=True)

    def brief(self) -> pd.DataFrame:
        return self._in_metric(self.summary).drop(columns="noise_floor")

    def compared(self) -> ComparedRows:
        rows = self.frame[(self.frame["metric"] == self.metric) & (self.frame["subset"] == 0)]
        return ComparedRows(rows, ["size"], "delta", f"Δ in {self.metric}")

    def findings(self) -> list[Finding]:
        limits = (
            "Intervals of distances treat the probe as fixed, and leave this error out; those of "
            "impact, switch and order_cost include their own. The error assumes that the probe's "
            f"examples are independent. {self.scope()}"
        )
        return [
            Finding(_QUESTION, *self._judgement()),
            limits_finding(limits),
        ]

    def _judgement(self) -> tuple[str, str]:
        if reason := self.unsound(self.frame):
            return "No verdict.", f"That is because {reason}."
        table = self.brief()
        whole, smallest = table.iloc[-1], table.iloc[0]  # the smallest size has the most subsets
        # The error of a mean over examples falls as one over the root of their number.
        quantile = float(stdtrit(smallest["subsets"] - 1, 0.975))
        error = quantile * smallest["spread"] * math.sqrt(smallest["size"] / whole["size"])
        half = (whole["high"] - whole["low"]) / 2
        detail = f"On all {whole['size']} examples Δ = {self.phrase(whole)}."
        if smallest["subsets"] < 8 or math.isnan(half):
            return "Cannot tell.", f"{detail} That takes an interval, and 8 subsets of one size."
        detail += (
            f" The choice of the probe adds an error of ±{number(error, False)} to that, at 95%."
        )
        if error <= half / 1.5:  # both are estimates, so a near tie decides nothing
            return f"Yes: the probe adds no more error than the {self.unit}s do.", detail
        if error <= half * 1.5:
            return f"The probe adds about as much error as the {self.unit}s do.", detail
        needed = (
            f" About {whole['size'] * (error / half) ** 2:,.0f} examples would even them."
            if half
            else ""
        )
        return f"No: the probe adds more error than the {self.unit}s do.", detail + needed

    def sections(self) -> list[Section]:
        on_whole_probe = self.frame[
            (self.frame["metric"] == self.metric) & (self.frame["subset"] == 0)
        ]
        means = self._in_metric(self._subsets)
        lines = {
            f"{size} examples": (
                np.array(means.loc[means["size"] == size, "mean"]),
                self.estimate(rows, "delta"),
            )
            for size, rows in on_whole_probe.groupby("size")
        }
        figure = dot_plot(
            lines, "Δ by probe size", f"Δ in {self.metric}", self.noise_floor[self.metric]
        )
        caption = (
            "Each dot is one subset of the probe; the bar is the first one's 95% interval over "
            f"{self.unit}s."
        )
        return [
            Section("The measurement", "", [(figure, caption)]),
            Section(
                "By size", "spread is the standard deviation over the subsets.", table=self.summary
            ),
            self.controls_section(),
        ]
