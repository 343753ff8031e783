"""At a change of data or task: keep the optimizer's state, or reset it?"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.engines.engine import has_losses
from trainmem.engines.loop import LoopEngine
from trainmem.engines.phase import Phase, as_phase, scaled
from trainmem.engines.probe import Chunk, dealt, materialised
from trainmem.errors import InputError, check_count
from trainmem.results.switch import PROBE_PARTS, SwitchResult
from trainmem.runner.driver import Seeds, Source, measure
from trainmem.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.optimizers import is_stock
from trainmem.state.snapshot import State
from trainmem.state.values import fingerprint
from trainmem.stats.arguments import check_number, check_positive

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
# By name: what is reset, and whether the rate warms up. The simpler choices come first.
_CHOICES = {
    "keep": ("", False),
    "reset": ("all", False),
    "reset first moment": ("first", False),
    "keep + warm-up": ("", True),
    "reset + warm-up": ("all", True),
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
    margin: float = 0.01,
    points: int = 10,
    seeds: Seeds = None,
    repeats: int = 8,
    engine: str = "auto",
    out: str | Path | None = None,
) -> SwitchResult:
    """Train on new data under each way of treating the optimizer, and compare held-out losses.

    Args:
        data: `data(rng)` returns the new phase's batches, in an order drawn from `rng`. If it
            returns a dict of such lists, those curricula are compared in place of the resets.
        probe: Labelled, held-out batches of the new task.
        lr: The new phase's learning rate, or one for each parameter group. The learner's own
            schedulers rest.
        old_probe: Labelled, held-out batches of the old task.
        schedule: `schedule(step)`, a factor on `lr`.
        warmup: Steps of linear warm-up in the choices that have one. By default a tenth of
            the phase, and at least 2.
        margin: The difference in loss that matters.
        points: How often the losses are read along the way.

    The other arguments are those of `backflow`.
    """
    check_positive("margin", margin)
    measurement = Switch(
        data, lr=lr, old_probe=old_probe, schedule=schedule, warmup=warmup, points=points
    )
    return measure(
        SwitchResult,
        measurement,
        source,
        probe,
        analysis={"margin": margin},
        seeds=seeds,
        repeats=repeats,
        engine=engine,
        out=out,
    )


class Switch(Measurement):
    name = "switch"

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
        check_count("points", points)
        for rate in lr if isinstance(lr, list) else [lr]:
            check_number("lr", rate)
        if not np.all(np.asarray(lr, dtype=float) >= 0) or not np.any(lr):
            raise InputError(f"lr must be the new phase's positive learning rate, not {lr!r}.")
        self.histories, self.lr, self.schedule = histories, lr, schedule
        self.warmup, self.points, self.curricula = warmup, points, False
        self.old_batches = None if old_probe is None else materialised(old_probe, "The old probe")
        self._old: list[Chunk] | None = None
        self._parts: dict[str, list[list[Chunk]]] = {}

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
        ramp = (self.warmup or max(2, len(phase) // 10)) if warm else 1
        factors = [
            min(1, (step + 1) / ramp) * (self.schedule(step) if self.schedule else 1)
            for step in range(len(phase))
        ]
        return scaled(
            Phase(phase.batches, **{**phase.overrides, "lr": self.lr}), factors, scheduled=False
        )

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return list(drawn)[:1]

    def prepare(self, loop: LoopEngine) -> list[str]:
        self._old = loop.examine(self.old_batches)[0] if self.old_batches else None
        if not all(has_losses(probe) for probe in (loop.probe, self._old) if probe):
            raise InputError(
                "A switch is judged by held-out loss, and the loss could not be computed on a "
                "probe; give it labelled batches of the kind that training uses."
            )
        self._parts = {"new": _parts_of(loop, loop.probe), "old": _parts_of(loop, self._old or [])}
        stock = all(map(is_stock, loop.learner.optimizers))  # others keep state in their groups too
        if stock and not (self.curricula or any(key.name for key in loop.base.only("optimizer"))):
            loop.remarks.append("The optimizer has no state, so keeping it is resetting it.")
        return []

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        readings = len(drawn) * (self.points + 1) * (2 if self.old_batches else 1)
        return Cost(sum(map(len, drawn.values())), readings, 3)

    def rows(self, run: Branches) -> list[Row]:
        probes = {"new": run.engine.probe, **({"old": self._old} if self._old else {})}
        at_start = {task: run.engine.losses(run.start, probe) for task, probe in probes.items()}
        rows: list[Row] = []
        for choice, phase in run.drawn[0].items():
            if (state := self._entering(run, choice)) is None:
                continue
            readings = np.unique(
                np.linspace(0, len(phase), self.points + 1).round().astype(int)
            ).tolist()
            losses = {0: at_start}
            for start, stop in pairwise(readings):
                (state,) = run.train([state], choice, key="new", part=range(start, stop))
                losses[stop] = {task: run.engine.losses(state, p) for task, p in probes.items()}
            stalled = run.stalled([run.start], [state], choice)
            for step, by_task in losses.items():
                for task, loss in by_task.items():
                    parts = self._parts[task] if step == len(phase) else []
                    by_part = chain((run.engine.losses(state, p) for p in parts), repeat(np.nan))
                    row = {"choice": choice, "task": task, "step": step, "loss": loss}
                    rows.append(
                        {**row, "stalled": stalled, **dict(zip(PROBE_PARTS, by_part, strict=False))}
                    )
        return rows

    def _entering(self, run: Branches, choice: str) -> State | None:
        """None where the choice would only repeat another."""
        what = "" if self.curricula else _CHOICES[choice][0]
        if what != "first":
            return run.engine.reset(run.start, "optimizer") if what else run.start
        slots = {key.slot for key in run.start.only("optimizer") if key.name}
        first: Sequence[str] = [f"optimizer.{slot}" for slot in FIRST_MOMENTS if slot in slots]
        return run.engine.reset(run.start, first) if 0 < len(first) < len(slots) else None


def _parts_of(loop: LoopEngine, probe: Sequence[Chunk]) -> list[list[Chunk]]:
    """The final loss is also read on each of these, and their spread gives the probe's error."""
    try:
        pieces = dealt([chunk.batch for chunk in probe], len(PROBE_PARTS))
        parts = [loop.examine(batches)[0] for batches in pieces] if len(pieces) > 1 else []
    except (LookupError, RuntimeError, ValueError):  # the batches cannot be cut by row
        return []
    return parts if all(map(has_losses, parts)) else []
