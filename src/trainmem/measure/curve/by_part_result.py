"""The result of `measure memory-curve --by slot` and `--by layer`."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trainmem.measure.results.result import Result
from trainmem.report.page import Finding, Section, limits_finding
from trainmem.report.plots import curve_plot
from trainmem.report.text import listed
from trainmem.stats.decay import half_life
from trainmem.stats.intervals import t_interval

WHOLE = "all"  # in the column `layer`
_KEYS = ["slot", "disturbance", "layer"]
# What a slot is called, the field that makes it decay, and that field's place and name.
_SLOTS = {
    "exp_avg": ("the first moment", "betas", 0, "β1"),
    "exp_avg_sq": ("the second moment", "betas", 1, "β2"),
    "momentum_buffer": ("the momentum", "momentum", 0, "momentum"),
    "square_avg": ("the second moment", "alpha", 0, "alpha"),
}
_AGREES = 0.1  # of a half-life


class CurveByPartResult(Result):
    measurement, value, title = "memory_curve_by_part", "influence", "Memory curve by part"

    @property
    def metric(self) -> str:
        return "update"

    @cached_property
    def summary(self) -> pd.DataFrame:
        """`mean` is the half-life of the influence, and `in_slot` that of the slot's own trace."""
        rows = []
        for key, of_part in self.frame.groupby(_KEYS, sort=False):
            curves = [curve for _, curve in of_part.groupby("repeat")]
            lives = np.array([_half_life(curve) for curve in curves])
            is_known = np.isfinite(lives).all()
            estimate = (
                t_interval(lives, self.level)[:3] if is_known else (lives.max(), math.nan, math.nan)
            )
            rows.append(
                {
                    **dict(zip(_KEYS, key, strict=True)),
                    **dict(zip(("mean", "low", "high"), estimate, strict=True)),
                    "in_slot": np.median([_half_life_in_slot(curve) for curve in curves]),
                    "predicted": self._predicted(key[0])[1],
                    "at_first": np.mean([curve["influence"].iloc[0] for curve in curves]),
                    **{"unit": "repeat", "n": len(curves)},
                }
            )
        return pd.DataFrame(rows).assign(low=lambda table: table["low"].clip(lower=0))

    def _predicted(self, slot: str) -> tuple[str, float]:
        """The decay that the optimizer was given, and the half-life that follows from it."""
        _, field, place, name = _SLOTS.get(slot, ("", "", 0, ""))
        given = str(self.manifest["learner"].get(field, "")).split(", ")
        decays = {float(values.split("/")[place]) for values in given if values}
        if len(decays) != 1 or not 0 < (decay := decays.pop()) < 1:
            return "", math.nan
        return f"{name} = {decay:g}", math.log(0.5) / math.log(decay)

    @property
    def _whole(self) -> pd.DataFrame:
        return self.summary[self.summary["layer"] == WHOLE]

    def findings(self) -> list[Finding]:
        slots = {
            slot: rows.set_index("disturbance")
            for slot, rows in self._whole.groupby("slot", sort=False)
        }
        lives = listed(
            f"{_life(rows.loc['small', 'in_slot'])} for {_named(slot)}"
            for slot, rows in slots.items()
        )
        detail = "\n".join(self._course(slot, rows) for slot, rows in slots.items())
        method = (
            "One slot is made a tenth too large (small), or 30 times (large), as by a loss spike. "
            "Weights, gradients and other slots stay those of the real run. The influence is the "
            "change in an update, as a share of it. It halves sooner than the slot forgets while "
            "the slot itself still grows, and later where a large second moment has all but "
            f"stopped a weight. {self.scope()}"
        )
        return [
            Finding(
                "How long does each part remember?",
                f"The half-life is {lives}.",
                detail,
            ),
            *self._where(),
            limits_finding(method),
        ]

    def _course(self, slot: str, rows: pd.DataFrame) -> str:
        decay, predicted = self._predicted(slot)
        check = ""
        if decay:
            agrees = abs(rows.loc["small", "in_slot"] / predicted - 1) <= _AGREES
            check = f" fades {'as' if agrees else 'unlike what'} {decay} predicts, and"
        last = self.frame.loc[self.frame["slot"] == slot, "lag"].max()
        small, large = (_life(rows.loc[size, "mean"], last) for size in ("small", "large"))
        return (
            f"{_named(slot).capitalize()}{check} loses half of its influence on the update in "
            f"{small} after a small disturbance, and in {large} after a large one."
        )

    def _where(self) -> list[Finding]:
        layers = self.summary[
            (self.summary["layer"] != WHOLE) & (self.summary["disturbance"] == "small")
        ]
        places = []
        for slot, rows in layers.groupby("slot", sort=False):
            shares = rows.set_index("layer")["at_first"] ** 2
            if shares.any():
                places.append(
                    f"{_named(slot)} in layer {shares.idxmax()} ({shares.max() / shares.sum():.0%})"
                )
        return (
            [Finding("Where does it act most?", f"{listed(places)}.".replace("the", "The", 1))]
            if places
            else []
        )

    def brief(self) -> pd.DataFrame:
        table = self._whole.drop(columns="layer")
        if self.manifest["settings"]["by"] == "layer":
            small = self.summary[self.summary["disturbance"] == "small"].drop(columns="disturbance")
            table = (
                small.sort_values("at_first", ascending=False)
                .groupby("slot")
                .head(6)
                .sort_values("slot", kind="stable")
            )
        return table.drop(columns=["unit", "n"]).rename(columns={"mean": "half_life"})

    def main_figures(self) -> tuple[pd.DataFrame, str]:
        table = self._whole.assign(name=self._whole["slot"] + ", " + self._whole["disturbance"])
        return table[["name", "mean", "low", "high"]].replace(
            np.inf, np.nan
        ), "half-life in updates"

    def _plot(self, rows: pd.DataFrame, by: str, title: str) -> Any:
        curves = self.summarised(rows.assign(lag=rows["lag"] + 1), [by, "lag"], "influence")
        curves = curves[curves["mean"] > 0].assign(low=curves["low"].clip(lower=0))
        labels = (title, "updates since the disturbance", "change in the update, as a share")
        return curve_plot(curves, "lag", by, labels, log=True, log_x=True)

    def sections(self) -> list[Section]:
        frame = self.frame[self.frame["influence"] > 0]
        whole = frame[frame["layer"] == WHOLE]
        named = whole.assign(part=whole["slot"] + ", " + whole["disturbance"])
        caption = "Bands are 95% intervals over data orders."
        figures = (
            [(self._plot(named, "part", "Influence of each slot"), caption)] if len(named) else []
        )
        layers = frame[(frame["layer"] != WHOLE) & (frame["disturbance"] == "small")]
        for slot, rows in layers.groupby("slot", sort=False):
            largest = rows.groupby("layer")["influence"].max().nlargest(6).index
            figures.append(
                (
                    self._plot(rows[rows["layer"].isin(largest)], "layer", f"{slot} by layer"),
                    caption,
                )
            )
        return [
            Section("The measurement", "", figures),
            Section("Summary", "`mean` is the half-life of the influence.", table=self.summary),
            self.controls_section(),
        ]


def _named(slot: str) -> str:
    return _SLOTS[slot][0] if slot in _SLOTS else f"the slot {slot}"


def _life(updates: float, last: int | None = None) -> str:
    if math.isfinite(updates):
        return f"{updates:,.0f} updates" if updates >= 20 else f"{updates:.2g} updates"
    return f"more than {last:,} updates" if last else "endless"


def _half_life(curve: pd.DataFrame) -> float:
    reading = half_life(curve["influence"].to_numpy())
    return (
        float(np.interp(reading, np.arange(len(curve)), curve["lag"]))
        if math.isfinite(reading)
        else reading
    )


def _half_life_in_slot(curve: pd.DataFrame) -> float:
    """From the rate of its fall, so also where that takes longer than the script."""
    trace = curve["trace"].to_numpy()
    last = int(np.argmax(trace <= trace[0] / 2)) or len(trace) - 1
    if not (trace[0] > 0 and trace[last] > 0):
        return 0.0 if trace[0] > 0 else math.nan
    fall = math.log2(trace[0] / trace[last])
    return curve["lag"].iloc[last] / fall if fall > 0 else math.inf
