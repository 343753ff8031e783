"""The result of `order_cost`: what each order of the data costs, and which one is enough."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trainmem.measure.results.excess import MOST_NAMED, ExcessResult
from trainmem.report.page import Finding
from trainmem.stats.effect import Effect
from trainmem.stats.excess import Excess, unaveraged_variance

MIMIC = " (Markov mimic)"
WHOLE_UPDATES = "whole updates reshuffled"
SAME_SHAPE = "reshuffled within shapes"
_MIXED = 0.5  # of a uniform place's variance: rows that move so much share no luck of order


class OrderResult(ExcessResult):
    measurement, title = "order_cost", "The cost of an order"
    key, reference = "order", "the same rows reshuffled"

    def _shared_chance(self, rows: pd.DataFrame) -> np.ndarray | float:
        places = rows.get("places", pd.Series(dtype=str)).dropna().astype(str).str.split()
        places = [names for names in places if names]
        if len(places) > 1 and np.array(places, float).var(0, ddof=1).mean() > _MIXED * 1e6 / 12:
            return 0.0
        return unaveraged_variance(self._by_model(rows, "loss"), self._by_model(rows, "reference"))

    def _own_figures(self, name: str) -> dict[str, Any]:
        rows = self.frame[self.frame["order"] == name]
        return {"correlated": rows["correlated"].mean(), "mimic": bool(rows["mimic"].iloc[0])}

    def _with(self, effect: Effect) -> list[dict[str, Any]]:
        return [row for row in super()._with(effect) if not row["mimic"]]

    def brief(self) -> pd.DataFrame:
        return super().brief().sort_index().drop(columns="mimic")

    def _plotted(self) -> list[list[str]]:
        kinds = self.verdicts.groupby("mimic")["order"]
        return [list(names) for _, names in kinds]

    @property
    def recommendation(self) -> str | None:
        """The cheapest candidate that is shown to be harmless."""
        return next((row["order"] for row in self._with("harmless")), None)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "recommendation": self.recommendation}

    def _decision(self) -> list[Finding]:
        verdicts = self.verdicts[~self.verdicts["mimic"]].to_dict("records")
        times = "; ".join(
            f"{row['correlated']:.2g} batches with {row['order']}"
            for row in verdicts
            if row["correlated"] > 0
        )
        detail = ""
        if times:
            detail = f"Gradients stay correlated for about {times} (1 means independent batches)."
        return [
            Finding("Is the order good enough?", self._answer(verdicts), detail),
            *self._mimics(),
        ]

    def _answer(self, rows: list[dict[str, Any]]) -> str:
        effects, best = [row["effect"] for row in rows], self.recommendation
        if effects == ["harmless"] and rows[0]["note"] == WHOLE_UPDATES:
            return "The order of the updates is; which rows share an update was not tested."
        if effects == ["harmless"] and "capture" in self.manifest:
            return (
                "Within the recorded updates it is, but they may all be of one class or source. "
                "`trainmem measure order-cost --at 0`, with a new --out, covers the run."
            )
        if len(rows) == 1:
            return {
                "harmless": "Yes: shuffling better would gain nothing that matters.",
                "harmful": "No: shuffle it better.",
            }.get(effects[0], "Cannot tell yet.")
        if best is None:
            if set(effects) == {"harmful"}:
                return "No, none of these is: shuffle better than the last."
            return "None of these is shown to be harmless yet."
        cheaper = effects[: effects.index("harmless")]
        doubt = " A cheaper one may do, which is unclear." if "unclear" in cheaper else ""
        return f"Use {best}: it is the cheapest that is shown to be harmless.{doubt}"

    def _mimics(self) -> list[Finding]:
        """Does the step from one label to the next account for the harm?"""
        table, sentences, effects = self.verdicts.set_index("order"), [], set()
        for row in self._with("harmful")[:MOST_NAMED]:
            if (name := row["order"] + MIMIC) in table.index and math.isfinite(row["peak"]):
                effect, peak = table.loc[name, ["effect", "peak"]]
                effects.add(effect)
                sentences.append(
                    f"{row['order']}: the excess peaks at {row['peak']:.3g}, and its mimic's at "
                    f"{peak:.3g} ({effect})."
                )
        answers = {"harmful": "Yes.", "harmless": "No.", "unclear": "Cannot tell yet."}
        answer = answers.get(effects.pop(), "") if len(effects) == 1 else "It depends on the order."
        meaning = (
            "A mimic keeps only how often each label follows each other one. Where it costs much "
            "less, the harm comes from longer memory, such as drift."
        )
        question = "Does a Markov mimic of the labels hurt too?"
        return [Finding(question, answer, " ".join([*sentences, meaning]))] if sentences else []

    def what_would_settle(self, excesses: Sequence[Excess], margin: float, floor: float) -> str:
        (excess,) = excesses
        if np.any(excess.shared) and len(excess.units) > 1 and not excess.settled_by(margin, floor):
            return (
                "the order hardly differs between repeats, and one order's luck cannot be told "
                "from its cost; let the stream draw its rows from rng, or pass a wider margin="
            )
        return super().what_would_settle(excesses, margin, floor)

    def _limits(self) -> str:
        mimic = ""
        if self.verdicts["mimic"].any():
            mimic = (
                "A Markov mimic is a random order in which each label follows each other one as "
                "often. "
            )
        return f"This tests the order of the rows, not their selection. {mimic}{super()._limits()}"

    def own_cautions(self) -> list[str]:
        if (self.frame["note"] == SAME_SHAPE).any():
            return [
                "The batches differ in shape, so rows were moved only between batches of one "
                "shape, and the cost of grouping by length is left out. Pass collate= to test it."
            ]
        if not (self.frame["note"] == WHOLE_UPDATES).any():
            return []
        return [
            "Rows could not be moved between the recorded updates, which differ in their shapes or "
            "in more than their rows. So the reference has the same updates in another order, and "
            "the cost of like rows in one batch is left out."
        ]
