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
from trainmem.measure.curve.result import CurveResult
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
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
    """Measure the distance after each step of B, and the half-life of hidden state.

    B's length is the horizon. The influence at a lag is the distance that hidden state causes in
    that one step: the branches get the same weights before each, so only what A left can act.

    `half_life` has no interval if the influence leaves the exponential by over 15% beyond its
    noise, within five half-lives. If not even the start fits, it is the lag from which the curve
    stays below half. It is None if the influence comes late, comes back, or starts within twice the
    noise floor. `summary` has each curve's peak, its final value and its total back-flow, the sum
    of its rises.

    Args:
        source: A function `build(seed)` that returns a trained `Learner`, or one `Learner`.
        histories: `histories(rng)` returns three lists of batches: A, A′ and B.
        probe: The held-out batches, or a `Dataset`, that predictions are compared on.
        conditions: Any of "carry", "reset", "equalize" and "transplant".
        hidden: The carriers that "equalize" and "transplant" move; by default all the probe
            cannot see.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Fresh draws of the histories for each seed.
        metrics: Any of "tv", "js", "hellinger" and "rms". The first makes the headline.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result with `curves` by step, `influence` by lag, and `half_life` in steps.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> rows = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randint(3, (400,)))
        >>> histories, probe = tm.histories.rows(rows), [torch.randn(32, 4)]
        >>> tm.memory_curve(learner, histories, probe, repeats=2).curves["step"].unique().tolist()
        [0, 1, 2, 3]
    """
    measurement = MemoryCurve(histories, conditions=conditions, hidden=hidden)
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


class MemoryCurve(Measurement):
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
        size = self.per_step(len(run.drawn[0]["b"]))
        for step in range(0, len(run.drawn[0]["b"]) - size + 1, size):
            starts = [state for pair in pairs.values() for state in pair]
            ends = run.train(starts, "b", part=range(step, step + size))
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
