"""The published protocol's four diagnostics: non-commutativity, alignment, CKA, trajectories."""

from typing import Any

import numpy as np
import torch
from torch import nn

from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, steps
from trainmem.measure.runner.measurement import Branches, Cost, Drawn, Histories, Measurement, Row
from trainmem.state.optimizers import FIRST_MOMENTS
from trainmem.state.snapshot import State

LONGEST = 6  # steps, for non-commutativity
POINTS = ("A", "AB", "A′", "A′B")


class Diagnostics(Measurement):
    """`histories` gives at least `LONGEST` steps a phase, of which the regime uses the first k."""

    name, batchable = "diagnostics", False

    def __init__(self, histories: Histories, k: int) -> None:
        self.histories, self.k = histories, k

    def settings(self) -> dict[str, Any]:
        return {"k": self.k}

    def cost(self, drawn: Drawn, trained: State) -> Cost:
        return Cost(LONGEST * (LONGEST + 3) + 4 * self.k, 2 * LONGEST + 8, 7)

    def placebo_path(self, drawn: Drawn) -> list[str]:
        return ["a"]

    def rows(self, run: Branches) -> list[Row]:
        loop, first_part = run.engine, range(self.k)
        assert isinstance(loop, LoopEngine)
        (a,), (a_prime,) = (
            run.train([run.start], n, key="a", part=first_part) for n in ("a", "a_prime")
        )
        ab, a_prime_b = run.train([a, a_prime], "b", part=first_part)
        places = principal_plane(
            np.concatenate([loop.respond(s, 2**20) for s in (a, ab, a_prime, a_prime_b)])
        )
        similar = [
            cka(features(loop, x), features(loop, y)) for x, y in ((a, a_prime), (ab, a_prime_b))
        ]
        values = [
            *(("noncommutativity", str(k), d) for k, d in enumerate(self._commutators(run), 1)),
            ("alignment", "", self._alignment(run, loop, a)),
            ("cka", "", similar[1] - similar[0]),
            *(
                (f"pc{axis + 1}", p, places[i, axis])
                for axis in (0, 1)
                for i, p in enumerate(POINTS)
            ),
        ]
        return [{"diagnostic": name, "point": point, "value": v} for name, point, v in values]

    def _commutators(self, run: Branches) -> list[float]:
        """The distance between the ends of AB and BA, with k = 1 … 6 steps in each phase."""
        a = b = run.start
        distances = []
        for k in range(1, LONGEST + 1):
            (a,), (b,) = (run.train([s], n, part=range(k - 1, k)) for s, n in ((a, "a"), (b, "b")))
            (ab,), (ba,) = (run.train([s], n, part=range(k)) for s, n in ((a, "b"), (b, "a")))
            distances.append(float(run.engine.compare([(ab, ba)])[0][run.engine.metrics[0]][0]))
        return distances

    def _alignment(self, run: Branches, loop: LoopEngine, a: State) -> float:
        """The cosine between B's first gradient and the momentum that A left."""
        momentum = {
            k.name: v
            for k, v in a.only("optimizer").items()
            if k.slot in FIRST_MOMENTS and v is not None
        }
        if not momentum or not loop.stepper.separable:
            return np.nan
        halfway = loop.with_gradient(
            a, steps(run.drawn[0]["b"])[0], Draw(run.seed, run.repeats, "b")
        )
        pairs = [
            (g, momentum[k.name])
            for k, g in halfway.only("gradients").items()
            if k.name in momentum
        ]
        x, y = (
            torch.cat([pair[side].flatten().cpu().double() for pair in pairs]) for side in (0, 1)
        )
        return float(x @ y / (x.norm() * y.norm()))


def features(loop: LoopEngine, state: State) -> np.ndarray | None:
    """The input of the model's last linear layer, on the probe."""
    layers = [m for m in loop.learner.model.modules() if isinstance(m, nn.Linear)]
    seen: list[torch.Tensor] = []
    for layer in layers[-1:]:
        with layer.register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].flatten(0, -2).clone())
        ):
            loop.read(state, loop.probe, False)
    return torch.cat(seen).cpu().double().numpy() if seen else None


def cka(x: np.ndarray | None, y: np.ndarray | None) -> float:
    """Linear centred kernel alignment: ‖YᵀX‖² / (‖XᵀX‖·‖YᵀY‖) of the centred features."""
    if x is None or y is None:
        return np.nan
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    scale = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    return float(np.linalg.norm(y.T @ x) ** 2 / scale) if scale > 0 else np.nan


def principal_plane(points: np.ndarray) -> np.ndarray:
    """The first two principal coordinates, signed so that AB and A′ lie beyond A."""
    if not np.isfinite(points).all():
        return np.full((len(points), 2), np.nan)
    left, sizes, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    plane = left[:, :2] * sizes[:2]
    return plane * np.where([plane[1, 0] >= plane[0, 0], plane[2, 1] >= plane[0, 1]], 1, -1)
