"""The result of `memory_curve`."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from trainmem.measure.results.result import ComparedRows, Result
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import curve_plot
from trainmem.stats.decay import Decay, Tail, decay, tail_of

_SETTLED = 1.5  # the ratio of the ends of a half-life's interval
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
        """In steps, for the first metric. Infinite if past the horizon, and None if it has none."""
        life = self._decays[self.metric][0].half_life
        return None if math.isnan(life) else life

    @cached_property
    def _decays(self) -> dict[str, tuple[Decay, int]]:
        return {metric: self._decay(metric) for metric in self.frame["metric"].unique()}

    def influence_by_unit(self, metric: str) -> pd.DataFrame:
        """With a column for each lag."""
        rows = self._lags[self._lags["metric"] == metric].dropna(subset="influence")
        rows = rows.assign(unit=self.unit_of(rows))
        return rows.pivot_table("influence", "unit", "lag").dropna(axis="columns")

    @cached_property
    def tail(self) -> Tail | None:
        """The share of the influence that is left at the last lag, and any slower time scale."""
        if self.half_life is None or math.isinf(self.half_life):
            return None
        return tail_of(
            self.influence_by_unit(self.metric).to_numpy(),
            self.half_life,
            self.resolution(self.metric),
        )

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "tail": self.tail and self.tail._asdict()}

    def _decay(self, metric: str) -> tuple[Decay, int]:
        units = self.influence_by_unit(metric).to_numpy()
        visible = units.size and units[:, 0].mean() / 2 > self.resolution(metric)
        return decay(units, self.level) if visible and not self.unsound(self._whole) else Decay(
            math.nan
        ), len(units)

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
            (mean, low, high, *_), count = self._decays[metric]
            where = {"statistic": "half_life", "condition": "influence", "metric": metric}
            figures = {
                "mean": mean,
                "low": low,
                "high": high,
                "unit": self.unit,
                "n": count,
            }
            lives.append({**where, **figures, "noise_floor": self.noise_floor[metric]})
        table = self.summarised(long, ["statistic", "condition", "metric"], "value")
        return pd.concat([table, pd.DataFrame(lives)], ignore_index=True)

    @property
    def is_open(self) -> bool:
        life, low, high, _ = self._decays[self.metric][0]
        return math.isfinite(life) and high > _SETTLED * low

    def brief(self) -> pd.DataFrame:
        table = self._in_metric(self.summary)
        return table if table["noise_floor"].any() else table.drop(columns="noise_floor")

    def _printed_table(self) -> pd.DataFrame:
        """The half-life, and the course of the first condition."""
        table = self.brief()
        first = table[table["condition"] == table["condition"].iloc[0]]
        return pd.concat([table[table["statistic"] == "half_life"], first])

    def compared(self) -> ComparedRows:
        rows = self._in_metric(self._whole)
        return ComparedRows(rows, ["condition"], "distance", f"{self.metric} distance", "step")

    def findings(self) -> list[Finding]:
        limits = (
            "Once hidden state has moved the weights, that difference can last far longer than "
            f"the half-life. The figures hold for these histories and this B. {self.scope()}"
        )
        return [
            Finding("How long does hidden state act?", *self._duration()),
            *self._course(),
            limits_finding(limits),
        ]

    def _duration(self) -> tuple[str, str]:
        if reason := self.unsound(self._whole):
            return "No verdict.", f"That is because {reason}."
        influence = self._in_metric(self.influence)
        if not influence["mean"].max() / 2 > self.resolution(self.metric):
            return (
                "It has no influence to measure.",
                "In no step of B does its effect stand clear of rounding and the noise floor.",
            )
        first = (
            "In the first step of B it moves the predictions by "
            f"{self.phrase(influence.iloc[0], signed=False)}."
        )
        if self.half_life is None:
            peak, late = (
                influence.loc[influence["mean"].idxmax()],
                influence[influence["mean"] > influence["mean"].max() / 2],
            )
            return (
                "It has no half-life, since it does not fade steadily.",
                f"{first} Its influence is largest at lag {peak['lag']}, and above half of that "
                f"as late as lag {late['lag'].max()}, of {len(influence) - 1} measured.",
            )
        last = len(influence) - 1
        if self.tail is None:
            return self._fading(self._decays[self.metric][0], last, first)
        left = f"At lag {last}, {self.tail.share_left:.0%} of it is left."
        if self.tail.slow is None:
            return self._fading(self._decays[self.metric][0], last, f"{first} {left}")
        slow = f"about {self.tail.slow:.2g}" if self.tail.slow <= last else f"over {last}"
        is_adam = "betas" in self.manifest["learner"]
        cause = " Adam's first moment fades fast, and its second slowly." if is_adam else ""
        return (
            f"It has two time scales, with half-lives of about {self.tail.fast:.2g} and {slow} "
            "steps.",
            f"{first} {left} One half-life would leave "
            f"{0.5 ** (last / self.half_life):.0%}.{cause}",
        )

    def _lengthen(self) -> str:
        return "Raise --updates." if self._is_from_command else "Lengthen B."

    def _fading(self, decay: Decay, last: int, first: str) -> tuple[str, str]:
        interval = f" (95% interval {decay.low:.3g} to {decay.high:.3g})"
        if math.isinf(decay.high):
            interval = f" (95% interval from {decay.low:.3g} up)"
        if math.isnan(decay.low) or math.isinf(decay.low):
            interval = ""
        if decay.shape != "exponential":
            first += " It does not decay exponentially, so the figure is rough and has no interval."
        if math.isfinite(decay.half_life):
            return f"Its half-life is {decay.half_life:.3g} steps{interval}.", first
        verb = "may be" if decay.low < last else "is"
        return (
            f"Its half-life {verb} > {last} steps, the last lag measured{interval}.",
            f"{first} {self._lengthen()}",
        )

    def _course(self) -> list[Finding]:
        table = self._in_metric(self.summary)
        carry = table[table["condition"] == "carry"].set_index("statistic")
        if not len(carry) or self.unsound(self._whole):
            return []
        curve = self._in_metric(self.curves[self.curves["condition"] == "carry"])
        top, last = curve.iloc[int(curve["mean"].fillna(0).argmax())], curve.iloc[-1]
        detail = (
            f"It is {self.phrase(top, signed=False)} there, and {self.phrase(last, signed=False)} "
            f"after {last['step']} steps. The rises along a curve, its total back-flow, sum to "
            f"{self.phrase(carry.loc['total_backflow'], signed=False)}."
        )
        answer = f"Their mean {self.metric} distance is largest at step {top['step']}."
        return [Finding("How do the branches go on?", answer, method=detail)]

    def sections(self) -> list[Section]:
        floor, band = self.noise_floor[self.metric], f"Bands are 95% intervals over {self.unit}s."
        curves, lags = (
            self._in_metric(table.assign(low=table["low"].clip(lower=0)))  # as every distance is
            for table in (self.curves, self.influence)
        )
        distance = curve_plot(
            curves, "step", "condition", ("Distance along B", "steps of B", self.metric), floor
        )
        labels = ("Influence of hidden state", "lag", self.metric)
        influence = curve_plot(lags, "lag", None, labels, floor, log=bool((lags["mean"] > 0).all()))
        if self.half_life is not None and math.isfinite(self.half_life):
            influence.axes[0].axvline(self.half_life, color="0.5", linewidth=0.8)
        figures = [
            (distance, f"Step 0 is before B. {band}"),
            (
                influence,
                "What hidden state does in one step; an upright line marks the half-life, if any.",
            ),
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
