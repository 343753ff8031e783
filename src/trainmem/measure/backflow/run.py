"""Back-flow of distinguishability: does a common phase B drive two branches further apart?

The protocol is that of Sevetlidis and Pavlidis, "Process-Tensor Tomography of SGD" (2026).
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.learner.engine import SKIPPED
from trainmem.learner.phase import scaled
from trainmem.measure.backflow.result import BackflowResult
from trainmem.measure.conditions import (
    CONDITIONS,
    as_conditions,
    check_transplant,
    entering,
    hidden_keys,
    label,
)
from trainmem.measure.results.result import checked_analysis
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.carriers import as_selectors
from trainmem.state.snapshot import State


def backflow(
    source: Source,
    histories: Histories,
    probe: Any,
    *,
    seeds: Seeds = None,
    repeats: int = 16,
    conditions: str | Iterable[str] = CONDITIONS,
    metrics: Sequence[str] | None = None,
    reset: str | Iterable[str] = "optimizer",
    hidden: str | Iterable[str] | None = None,
    retry: bool = False,
    precision: float | None = None,
    interval: str = "t",
    margin: float | Mapping[str, float] | None = None,
    engine: str = "auto",
    out: str | Path | None = None,
) -> BackflowResult:
    """Train on A in one branch and A′ in another, then on B in both, and measure Δ = D2 − D1.

    D1 and D2 are the distances between the branches' predictions before and after B.

    "equalize" and "transplant" take the hidden state from branch A, so they are not symmetric in A
    and A′. D1 is taken before the edit, but under "transplant" after it, where it must be 0. A
    reset of any carrier but the optimizer goes back to how it was handed over. Seeds that give the
    same state count as one model, and probe rows are never units of an interval.

    Args:
        source: A function `build(seed)` that returns a trained `Learner`, or one `Learner`.
        histories: `histories(rng)` returns three lists of batches: A, A′ and B.
        probe: The held-out batches, or a `Dataset`, that predictions are compared on.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Fresh draws of the histories for each seed.
        conditions: Any of "carry", "reset", "equalize" and "transplant".
        metrics: Any of "tv", "js", "hellinger" and "rms". The first makes the headline.
        reset: The carriers or slots that the "reset" condition makes fresh.
        hidden: Those that "equalize" and "transplant" move; by default all the probe cannot see.
        retry: Run a non-finite repeat again at half the learning rate.
        precision: The wanted half-width of the headline's interval. `seeds` and `repeats` then
            size a pilot, from which the final counts are chosen.
        interval: "t" on the seed means, or the paper's "pooled-bootstrap".
        margin: The size below which an effect is negligible, or such sizes by metric.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result that prints its finding. `summary` has Δ under each condition, with its interval
        and verdict, and `hidden_memory` says whether hidden state carried the history.

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        >>> rows = torch.utils.data.TensorDataset(torch.randn(400, 4), torch.randint(3, (400,)))
        >>> histories, probe = tm.histories.rows(rows), [torch.randn(32, 4)]
        >>> tm.backflow(learner, histories, probe, repeats=2).summary["condition"].unique().tolist()
        ['carry', 'reset', 'equalize', 'transplant']
    """
    return measure(
        BackflowResult,
        Backflow(histories, conditions=conditions, reset=reset, hidden=hidden, retry=retry),
        source,
        probe,
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
        metrics=metrics,
        precision=precision,
        analysis=checked_analysis(interval, margin),
    )


class Backflow(Measurement):
    name = "backflow"

    def __init__(
        self,
        histories: Histories,
        *,
        conditions: str | Iterable[str] = CONDITIONS,
        reset: str | Iterable[str] = "optimizer",
        hidden: str | Iterable[str] | None = None,
        retry: bool = False,
    ) -> None:
        self.histories, self.conditions, self.retry = histories, as_conditions(conditions), retry
        self.reset, self.hidden = as_selectors(reset), as_selectors(hidden or ())

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("conditions", "reset", "hidden", "retry")}

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        ends = 1 + len(self.conditions) + ("reset" in self.conditions)
        steps = len(drawn["a"]) + len(drawn["a_prime"]) + ends * len(drawn["b"])
        return Cost(steps, probes=2 + ends + ("transplant" in self.conditions), states=4 + ends)

    def rows(self, run: Branches) -> list[Row]:
        rows = self._attempt(run)
        failed = np.any([row["failed"] for row in rows], axis=0)
        if not (self.retry and failed.any()):
            return [{**row, "retried": False} for row in rows]
        # Every branch again, so that the repeat stays paired.
        halved = [{name: scaled(p, [0.5] * len(p)) for name, p in d.items()} for d in run.drawn]
        return [
            {**{name: np.where(failed, again[name], row[name]) for name in row}, "retried": failed}
            for row, again in zip(rows, self._attempt(replace(run, drawn=halved)), strict=True)
        ]

    def _attempt(self, run: Branches) -> list[Row]:
        a, a_prime = run.diverge()
        edits = {"equalize", "transplant"} & set(self.conditions)
        hidden = hidden_keys(run, a, a_prime, self.hidden) if edits else []
        before = entering(run, a, a_prime, self.conditions, hidden, self.reset)
        starts = [pair if name == "transplant" else (a, a_prime) for name, pair in before.items()]
        d1 = dict(zip(before, run.engine.compare(starts, losses=True), strict=True))
        if "transplant" in before:
            check_transplant(run, before["transplant"], d1["transplant"])

        ends = run.train([state for pair in before.values() for state in pair], "b")
        after = dict(zip(before, zip(ends[::2], ends[1::2], strict=True), strict=True))
        d2 = dict(zip(after, run.engine.compare(list(after.values()), losses=True), strict=True))

        rows: list[Row] = []
        for condition, (first, second) in after.items():
            one, two = d1[condition], d2[condition]
            common = {
                **{f"loss1{end}": one.get(f"loss{end}", np.nan) for end in ("", "_prime")},
                **{f"loss2{end}": two.get(f"loss{end}", np.nan) for end in ("", "_prime")},
                "skipped": first[SKIPPED],
                "skipped_prime": second[SKIPPED],
                "stalled": run.stalled(before[condition], after[condition], "b"),
                "hidden": ", ".join(sorted(set(map(label, hidden)))),
            }
            for metric in run.engine.metrics:
                delta = two[metric] - one[metric]
                figures = {"d1": one[metric], "d2": two[metric], "delta": delta}
                where = {"condition": condition, "metric": metric}
                rows.append({**where, **figures, "failed": np.isnan(delta), **common})
        return rows
