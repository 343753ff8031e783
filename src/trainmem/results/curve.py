"""The result of `memory_curve`."""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from trainmem.report.page import Finding, Section
from trainmem.report.plots import curve_plot
from trainmem.results.result import Result
from trainmem.stats.decay import half_life
from trainmem.stats.intervals import Estimate, jackknife

_REPEAT = ["seed", "repeat"]


class CurveResult(Result):
    measurement, value, title = "memory_curve", "distance", "Memory curve"

    @cached_property
    def _whole(self) -> pd.DataFrame:
        """A curve that turns non-finite is left out at every step, so that the mean has no jump."""
        frame, columns = self.frame, {}
        for column, given in (
            ("distance", frame["distance"].notna()),
            ("influence", frame["influence"].notna() | (frame["step"] == 0)),
        ):
            finite = given.groupby([frame[key] for key in (*_REPEAT, "condition")]).transform("all")
            columns[column] = frame[column].where(finite)
        return frame.assign(**columns)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The mean distance at each step."""
        return self.summarised(self._whole, ["condition", "metric", "step"], "distance")

    @cached_property
    def _lags(self) -> pd.DataFrame:
        frame = self._whole
        rows = frame[(frame["condition"] == frame["condition"].iloc[0]) & (frame["step"] > 0)]
        return rows.assign(lag=rows["step"] - 1)

    @cached_property
    def influence(self) -> pd.DataFrame:
        """What hidden state does in the one step at each lag."""
        return self.summarised(self._lags, ["metric", "lag"], "influence")

    @property
    def half_life(self) -> float | None:
        """In steps, for the first metric. None without influence; infinite if past the horizon."""
        mean = self._half_life(self.metric)[0].mean
        return None if math.isnan(mean) else mean

    def _floor(self, metric: str) -> float:
        """An influence that rounding alone could make has no half-life either."""
        double = self.manifest["learner"]["dtype"] == "torch.float64"
        rounding = float(np.finfo(np.float64 if double else np.float32).eps)
        return max(self.noise_floor[metric], rounding**2 if metric == "js" else rounding)

    def _half_life(self, metric: str) -> tuple[Estimate, int]:
        rows = self._lags[self._lags["metric"] == metric].dropna(subset="influence")
        rows = rows.assign(unit=self.unit_of(rows))
        units = rows.pivot_table("influence", "unit", "lag").dropna(axis="columns").to_numpy()
        if not units.size or units[:, 0].mean() <= self._floor(metric) or self.unsound(self._whole):
            return Estimate(math.nan), len(units)
        return jackknife(units, half_life), len(units)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The peak, the end and the total back-flow of each curve, and the half-life."""
        keys = [*_REPEAT, "condition", "metric"]
        grouped = self._whole.groupby(keys, sort=False)["distance"]
        rises = grouped.diff().clip(lower=0).groupby([self._whole[key] for key in keys], sort=False)
        statistics = {
            "peak": grouped.max(),
            "final": grouped.last(),
            "total_backflow": rises.sum(min_count=1),
        }
        long = pd.DataFrame(statistics).reset_index().melt(keys, var_name="statistic")
        lives = []
        for metric in self.frame["metric"].unique():
            (mean, low, high, *_), count = self._half_life(metric)
            where = {"statistic": "half_life", "condition": "influence", "metric": metric}
            figures = {
                "mean": mean,
                "low": np.maximum(low, 0),
                "high": high,
                "unit": self.unit,
                "n": count,
            }
            lives.append({**where, **figures, "noise_floor": self.noise_floor[metric]})
        table = self.summarised(long, ["statistic", "condition", "metric"], "value")
        return pd.concat([table, pd.DataFrame(lives)], ignore_index=True)

    def brief(self) -> pd.DataFrame:
        table = self.summary[self.summary["metric"] == self.metric]
        return table if table["noise_floor"].any() else table.drop(columns="noise_floor")

    def findings(self) -> list[Finding]:
        limits = (
            "Once hidden state has moved the weights, that difference can last far longer than "
            f"the half-life. The figures hold for these histories and this B. {self.scope()}"
        )
        return [
            Finding("How long does hidden state act?", *self._duration()),
            *self._course(),
            Finding("What this does not show.", "", limits),
        ]

    def _duration(self) -> tuple[str, str]:
        if reason := self.unsound(self._whole):
            return "No verdict.", f"That is because {reason}."
        if self.half_life is None:
            return (
                "It has no influence to measure.",
                "Its effect on the first step is at the noise floor.",
            )
        own = self.influence[self.influence["metric"] == self.metric]
        first = (
            "In the first step of B it moves the predictions by "
            f"{self.phrase(own.iloc[0], signed=False)}."
        )
        if math.isinf(self.half_life):
            return (
                f"Its half-life is > {len(own) - 1} steps, the last lag measured.",
                f"{first} Lengthen B.",
            )
        row = self.brief().iloc[-1]
        interval = (
            ""
            if math.isnan(row["low"])
            else f" (95% interval {row['low']:.3g} to {row['high']:.3g})"
        )
        return f"Its half-life is {self.half_life:.3g} steps{interval}.", first

    def _course(self) -> list[Finding]:
        table = self.brief()
        carry = table[table["condition"] == "carry"].set_index("statistic")
        if not len(carry) or self.unsound(self._whole):
            return []
        curve = self.curves[
            (self.curves["condition"] == "carry") & (self.curves["metric"] == self.metric)
        ]
        top, last = curve.iloc[int(curve["mean"].fillna(0).argmax())], curve.iloc[-1]
        detail = (
            f"It is {self.phrase(top, signed=False)} there, and {self.phrase(last, signed=False)} "
            f"after {last['step']} steps. The rises along a curve, its total back-flow, sum to "
            f"{self.phrase(carry.loc['total_backflow'], signed=False)}."
        )
        answer = f"Their mean {self.metric} distance is largest at step {top['step']}."
        return [Finding("How do the branches go on?", answer, detail)]

    def sections(self) -> list[Section]:
        floor, band = self.noise_floor[self.metric], f"Bands are 95% intervals over {self.unit}s."
        curves, lags = (t[t["metric"] == self.metric] for t in (self.curves, self.influence))
        distance = curve_plot(
            curves, "step", "condition", ("Distance along B", "steps of B", self.metric), floor
        )
        labels = ("Influence of hidden state", "lag", self.metric)
        influence = curve_plot(lags, "lag", None, labels, floor, log=bool((lags["mean"] > 0).all()))
        if self.half_life is not None and math.isfinite(self.half_life):
            influence.axes[0].axvline(self.half_life, color="0.5", linewidth=0.8)
        figures = [
            (distance, f"Step 0 is before B. {band}"),
            (influence, "What hidden state does in one step; an upright line marks the half-life."),
        ]
        return [
            Section("The measurement", "", figures),
            Section(
                "Summary",
                "Each statistic is taken curve by curve, then averaged.",
                table=self.summary,
            ),
            self.controls_section(),
        ]
