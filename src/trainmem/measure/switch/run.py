"""At a change of data or task: keep the optimizer's state, or reset it?"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Phase, as_phase, scaled
from trainmem.learner.probe import materialised
from trainmem.measure.changes.state import CHANGES, warmed_up
from trainmem.measure.paired import Paired, scorer_for
from trainmem.measure.results.result import checked_margin
from trainmem.measure.runner.driver import Seeds, Source, measure
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Row
from trainmem.measure.switch.result import PROBE_PARTS, SwitchResult
from trainmem.state.optimizers import is_stock
from trainmem.state.snapshot import State
from trainmem.state.values import fingerprint
from trainmem.stats.arguments import check_number

# By name: the built-in change, and whether the rate warms up. The simpler choices come first.
_CHOICES = {
    "keep": ("", False),
    "reset": ("optimizer reset", False),
    "reset first moment": ("first moment dropped", False),
    "keep + warm-up": ("", True),
    "reset + warm-up": ("optimizer reset", True),
}


def switch(
    source: Source,
    data: Histories,
    probe: Any,
    *,
    lr: float | list[float],
    old_probe: Any = None,
    schedule: Callable[[int], float] | None = None,
    warmup: int | None = None,
    margin: float | None = 0.01,
    points: int = 10,
    seeds: Seeds = None,
    repeats: int = 8,
    engine: str = "auto",
    out: str | Path | None = None,
) -> SwitchResult:
    """Train on new data under each way of treating the optimizer, and compare held-out losses.

    Keeping and resetting are each also tried with a warm-up, so that a reset is not credited with
    the warm-up's effect. Final losses are compared pair by pair, with intervals that hold together
    (Bonferroni) and include the probe's sampling error (`loss_part_0` and so on in `frame`).

    Each of the `contrasts` gets the `effect` that `impact` would give it, at the last step only,
    since a warm-up is slower at first by design. A choice is ruled out if it diverged, or if it is
    harmful against another that is harmless against it on both tasks. The simplest choice wins a
    tie.

    Args:
        source: A `Learner`, or a function `build(seed)` that returns a trained one.
        data: `data(rng)` returns the new phase's batches, in an order drawn from `rng`. If it
            returns a dict of such lists, those curricula are compared in place of the resets.
        probe: Labelled, held-out batches of the new task.
        lr: The new phase's learning rate, or one for each parameter group. The learner's own
            schedulers rest.
        old_probe: Labelled, held-out batches of the old task.
        schedule: `schedule(step)`, a factor on `lr`.
        warmup: Steps of linear warm-up in the choices that have one. By default a tenth of
            the phase, and at least 2.
        margin: The difference in final loss that matters. None gives the default of `impact`.
        points: How often the losses are read along the way.
        seeds: A count or a list; 5 by default, and 1 for one `Learner`.
        repeats: Data orders for each seed.
        engine: "auto", "loop" or "batched".
        out: A run folder. Finished work is kept there, and the same call continues it.

    Returns:
        A result whose `recommendation` is a choice such as "keep" or "reset", or else "no
        practical difference", "trade-off" or "cannot tell".

    Example:
        >>> import torch, trainmem as tm
        >>> model = torch.nn.Linear(4, 3)
        >>> learner = tm.Learner(model, torch.optim.SGD(model.parameters()))
        >>> *batches, probe = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(4)]
        >>> tm.switch(learner, lambda rng: batches, [probe], lr=1e-4, repeats=2).recommendation
        'no practical difference'
    """
    measurement = Switch(
        data, lr=lr, old_probe=old_probe, schedule=schedule, warmup=warmup, points=points
    )
    return measure(
        SwitchResult,
        measurement,
        source,
        probe,
        analysis=checked_margin(margin),
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class Switch(Paired):
    name = "switch"
    may_fuse = False  # a stored run must continue with the rounding that it began with

    def __init__(
        self,
        histories: Histories,
        *,
        lr: float | list[float],
        old_probe: Any = None,
        schedule: Callable[[int], float] | None = None,
        warmup: int | None = None,
        points: int = 10,
    ) -> None:
        check_count("warmup", 2 if warmup is None else warmup, 2)
        super().__init__(histories, None, points)
        for rate in lr if isinstance(lr, list) else [lr]:
            check_number("lr", rate)
        if not np.all(np.asarray(lr, dtype=float) >= 0) or not np.any(lr):
            raise InputError(f"lr must be the new phase's positive learning rate, not {lr!r}.")
        self.lr = lr
        self.schedule = schedule
        self.warmup = warmup
        self.curricula = False
        self.old_batches = None if old_probe is None else materialised(old_probe, "The old probe")

    def settings(self) -> dict[str, Any]:
        return {
            **{"lr": self.lr, "warmup": self.warmup, "points": self.points},
            "schedule": self.schedule and getattr(self.schedule, "__name__", "given"),
            "old_probe": self.old_batches and fingerprint(self.old_batches),
        }

    def phases(self, given: Any) -> Drawn:
        self.curricula = isinstance(given, Mapping)
        if not self.curricula:
            phase = as_phase(given, "The new data")
            return {name: self._at_rate(phase, warm) for name, (_, warm) in _CHOICES.items()}
        drawn = {
            str(n): self._at_rate(as_phase(b, f"Order {n!r}"), False) for n, b in given.items()
        }
        if len(drawn) < 2 or len({len(phase) for phase in drawn.values()}) > 1:
            raise InputError("Comparing curricula takes two or more orders of the same length.")
        return drawn

    def _at_rate(self, phase: Phase, warm: bool) -> Phase:
        updates = (batch // self.accumulate for batch in range(len(phase)))
        factors = [self.schedule(step) if self.schedule else 1 for step in updates]
        at_rate = Phase(phase.batches, **{**phase.overrides, "lr": self.lr})
        return scaled(
            warmed_up(at_rate, self.warmup, self.accumulate) if warm else at_rate,
            factors,
            scheduled=False,
        )

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return list(drawn)[:1]

    def prepare(self, loop: LoopEngine) -> list[str]:
        super().prepare(loop)
        if self.old_batches:
            self.scorers.append(scorer_for(loop, self.old_batches))
        stock = all(map(is_stock, loop.learner.optimizers))  # others keep state in their groups too
        if stock and not (self.curricula or any(key.name for key in loop.base.only("optimizer"))):
            loop.remarks.append("The optimizer has no state, so keeping it is resetting it.")
        return []

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        readings = len(drawn) * (self.points + 1) * (2 if self.old_batches else 1)
        return Cost(sum(map(len, drawn.values())), readings, 3)

    def rows(self, run: Branches) -> list[Row]:
        steps = len(next(iter(run.drawn[0].values())))
        size = self.per_step(steps)
        readings = size * np.unique(
            np.linspace(0, steps // size, self.points + 1).round().astype(int)
        )
        tasks = ["new", "old"] if self.old_batches else ["new"]
        rows: list[Row] = []
        for choice in run.drawn[0]:
            change = CHANGES.get("" if self.curricula else _CHOICES[choice][0])
            if change and not change.applies(run.engine.loop):  # it would only repeat another
                continue
            state = change.start(run).state if change else run.start
            phases = [drawn[choice] for drawn in run.drawn]
            table, stalled = self.scored(run, state, phases, readings.tolist(), "new", choice)
            # A row for each step and task, with the tasks of one step together.
            whole, *parts = np.moveaxis(table.reshape(len(table), -1, table.shape[-1]), -1, 0)
            rows.append(
                {
                    "choice": choice,
                    "task": np.tile(tasks, (1, len(readings))),
                    "step": readings.repeat(len(tasks))[None] // size,
                    **{"loss": whole, "stalled": stalled},
                    **dict(zip(PROBE_PARTS, parts, strict=True)),
                }
            )
        return rows
