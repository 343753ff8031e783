"""How long each slot of the optimizer acts, and in which layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.errors import InputError
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, as_phase, steps, window
from trainmem.measure.curve.by_part_result import WHOLE
from trainmem.measure.curve.shadows import Shadow, Shadows
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.optimizers import innermost
from trainmem.state.ranks import gathered
from trainmem.state.snapshot import State

_READINGS = 80  # that lie closer at the start
_FADED = 1 / 8  # of its start, from which a slot is followed no further
_MOST_LAYERS = 24
_CONTROL_UPDATES = 10


class CurveByPart(Measurement):
    name = "memory_curve_by_part"
    batchable = False

    def __init__(self, histories: Histories, by: str) -> None:
        self.histories, self.by = histories, by

    def settings(self) -> dict[str, Any]:
        return {"by": self.by}

    def phases(self, given: Any) -> Drawn:
        phase = as_phase(given, "The updates")
        return {"b": phase, "placebo": window(phase, 0, _CONTROL_UPDATES)}

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return ["placebo"]

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        return Cost(len(drawn["b"]), 0, states=4)

    def rows(self, run: Branches) -> list[Row]:
        loop: LoopEngine = run.engine.loop
        shadows = Shadows([core for outer in loop.learner.optimizers for core in innermost(outer)])
        layers = _layers(dict(loop.learner.model.named_parameters())) if self.by == "layer" else {}
        plan = [step for step in steps(run.drawn[0]["b"]) if not step.batch.is_held_out]
        lags = set(np.geomspace(1, len(plan) - 1, _READINGS).round().astype(int).tolist())
        rows: list[Row] = []
        first: dict[tuple[str, str], dict[str, float]] = {}
        loop.load(loop.base)
        with shadows.following():
            for lag, step in enumerate(plan):
                shadows.is_reading = lag in lags
                loop.stepper.step(loop.seeded_batch(step, Draw(run.seed, run.repeats, "b")))
                for key, shadow in list(shadows.followed.items()) if lag in lags else ():
                    whole, *parts = _readings(shadow, shadows.update, layers)
                    where = {"slot": key[0], "disturbance": key[1], "lag": lag - 1}
                    rows += [{**where, **reading} for reading in (whole, *parts)]
                    start = first.setdefault(key, whole)
                    if all(whole[name] <= _FADED * start[name] for name in ("trace", "influence")):
                        del shadows.followed[key]
                if first and not shadows.followed:
                    break
        if not rows:
            raise InputError(
                "The optimizer keeps nothing for each weight, so it has no slot to follow."
            )
        return rows


def _readings(
    shadow: Shadow, update: Mapping[Tensor, float], layers: Mapping[str, list[Tensor]]
) -> list[dict[str, Any]]:
    """For the whole model and then each layer. The influence is a share of the whole update."""
    parts = {WHOLE: list(shadow.values), **layers}
    sums = [
        [
            sum(squares.get(parameter, 0.0) for parameter in parameters)
            for parameters in parts.values()
        ]
        for squares in (shadow.trace, shadow.effect, update)
    ]
    trace, effect, size = np.sqrt(np.sum(gathered(sums), axis=0))
    influence = effect / size[0] if size[0] else 0 * effect
    return [
        {"layer": name, "trace": trace[index], "influence": influence[index]}
        for index, name in enumerate(parts)
    ]


def _layers(parameters: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """By as many parts of their names as keep them few."""
    paths = {p: name.split(".")[:-1] or [name] for name, p in parameters.items() if p.requires_grad}
    for depth in range(max(map(len, paths.values())), 0, -1):
        layers: dict[str, list[Tensor]] = {}
        for parameter, path in paths.items():
            layers.setdefault(".".join(path[:depth]), []).append(parameter)
        if len(layers) <= _MOST_LAYERS:
            break
    return layers
