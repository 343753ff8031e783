"""How long the memory lasts: distances along a common continuation, and influence by lag."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.measure.conditions import (
    CONDITIONS,
    as_conditions,
    check_transplant,
    entering,
    hidden_keys,
)
from trainmem.results.curve import CurveResult
from trainmem.runner.driver import Seeds, Source, measure
from trainmem.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.carriers import as_selectors
from trainmem.state.snapshot import State


def memory_curve(
    source: Source,
    histories: Histories,
    probe: Any,
    *,
    conditions: str | Iterable[str] = CONDITIONS,
    hidden: str | Iterable[str] | None = None,
    seeds: Seeds = None,
    repeats: int = 16,
    metrics: Sequence[str] | None = None,
    engine: str = "auto",
    out: str | Path | None = None,
) -> CurveResult:
    """The distance after each step of B, whose length is the horizon, and the half-life.

    The influence at a lag is the distance that hidden state causes in that one step: the two
    branches get the same weights before each step, so only what A left in them can act.
    The arguments are those of `backflow`.
    """
    measurement = Curve(histories, conditions=conditions, hidden=hidden)
    return measure(
        CurveResult,
        measurement,
        source,
        probe,
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
        metrics=metrics,
    )


class Curve(Measurement):
    name = "memory_curve"

    def __init__(
        self,
        histories: Histories,
        *,
        conditions: str | Iterable[str] = CONDITIONS,
        hidden: str | Iterable[str] | None = None,
    ) -> None:
        self.histories, self.conditions = histories, as_conditions(conditions)
        self.hidden = as_selectors(hidden or ())

    def settings(self) -> dict[str, Any]:
        return {"conditions": self.conditions, "hidden": self.hidden}

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        branches = 2 + len(self.conditions) + ("reset" in self.conditions)
        along = branches * len(drawn["b"])
        return Cost(len(drawn["a"]) + len(drawn["a_prime"]) + along, along + 3, 1 + 2 * branches)

    def rows(self, run: Branches) -> list[Row]:
        a, a_prime = run.diverge()
        hidden = hidden_keys(run, a, a_prime, self.hidden)
        pairs = entering(run, a, a_prime, (*self.conditions, "transplant"), hidden, ["optimizer"])
        before, grafted = run.engine.compare([(a, a_prime), pairs["transplant"]])
        check_transplant(run, pairs["transplant"], grafted)
        pairs = {**{c: pairs[c] for c in self.conditions}, "influence": pairs["transplant"]}
        del a, a_prime  # they would stay in memory for the whole horizon
        curve = [{c: grafted if c == "transplant" else before for c in self.conditions}]
        stalled = np.full(len(run.repeats), "not yet")
        for step in range(len(run.drawn[0]["b"])):
            starts = [state for pair in pairs.values() for state in pair]
            ends = run.train(starts, "b", part=range(step, step + 1))
            if np.any(stalled != ""):
                stalled = np.where(stalled == "", "", run.stalled(starts[-2:], ends[-2:], "b"))
            del starts
            pairs = dict(zip(pairs, zip(ends[::2], ends[1::2], strict=True), strict=True))
            del ends
            curve.append(dict(zip(pairs, run.engine.compare(list(pairs.values())), strict=True)))
            pairs["influence"] = self._rejoined(run, *pairs["influence"])
        return [
            {
                **{"step": step, "condition": condition, "metric": metric},
                "distance": figures[condition][metric],
                "influence": figures["influence"][metric] if step else np.nan,
                "stalled": stalled,
            }
            for step, figures in enumerate(curve)
            for condition in self.conditions
            for metric in run.engine.metrics
        ]

    def _rejoined(self, run: Branches, first: State, second: State) -> tuple[State, State]:
        """The second takes the first's weights again, and keeps only its own hidden state."""
        first, second = map(run.engine.for_evaluation, (first, second))
        return first, first.take_keys(hidden_keys(run, first, second, self.hidden), source=second)
