"""Scenarios about gradients and reinforcement learning. Each docstring is shown to the user."""

import warnings
from typing import Any

import numpy as np

from trainmem.errors import TrainmemWarning
from trainmem.sa.algorithms import aggregation
from trainmem.sa.algorithms.estimators import ESTIMATORS
from trainmem.sa.algorithms.gap import gradient_gap as measure_gap
from trainmem.sa.algorithms.minimizer import minimize
from trainmem.sa.noise import finite
from trainmem.sa.noise.source import Noise, check_range
from trainmem.sa.results import Figures
from trainmem.sa.scenarios.outcome import Check, ScenarioEvidence, mean_check
from trainmem.sa.simulation.schedules import Schedule
from trainmem.sa.theory.frozen import settling_time
from trainmem.sa.theory.prediction import compare


def _bars(checks: list[Check], title: str) -> Figures:
    from trainmem.sa.plots import bars

    series = {name: [getattr(c, name) for c in checks] for name in ("observed", "predicted")}
    return [(bars([c.quantity for c in checks], series, title, "final x"), "Means over the runs.")]


def responsive(keep: float) -> Noise:
    """Keeps its bit with chance `keep`, and otherwise redraws it from Bernoulli(¼ + x/2)."""
    keep = check_range("keep", keep, 0, 0.99)

    def kernel(x: float) -> np.ndarray:
        up = (1 - keep) * min(max(0.25 + x / 2, 0.0), 1.0)
        return np.array(((1 - up, up), (1 - keep - up, keep + up)))

    return finite.markov(kernel, states=2)


def tilted_loss(x: float, z: int) -> float:
    return x * x / 2 - z


def _minima(
    loss: Any, noise: Noise, runs: int, steps: int, seed: int, **options: Any
) -> np.ndarray:
    options = {"bounds": [(-0.5, 1.5)], "delta": 0.4, "maxiter": steps, **options}
    return np.array(
        [minimize(loss, 0.0, noise=noise, seed=seed + r, **options).x for r in range(runs)]
    )


def gradient_gap(
    mu: float = 0.1, epsilon: float = 0.25, *, runs: int, steps: int, seed: int
) -> ScenarioEvidence:
    """When the data respond to the model, SGD stops short of the optimum.

    X = ±1 and Y ~ Bernoulli(½ + μX + εθX). The prediction is ½ + θX, with squared loss. SGD finds
    μ/(1 − ε); the optimum is μ/(1 − 2ε).
    """
    mu, epsilon = check_range("mu", mu, -0.15, 0.15), check_range("epsilon", epsilon, 0, 0.3)

    def kernel(theta: float) -> np.ndarray:
        lean = mu + epsilon * theta
        row = (0.25 - lean / 2, 0.25 + lean / 2, 0.25 + lean / 2, 0.25 - lean / 2)
        return np.array((row, row, row, row))

    def loss(theta: float, z: np.ndarray) -> float:
        return (z[1] - 0.5 - theta * z[0]) ** 2

    def descent(theta: float, z: np.ndarray) -> float:
        return 2 * z[0] * (z[1] - 0.5 - theta * z[0])

    noise = finite.markov(kernel, states=4, values=[(-1.0, 1), (-1, 0), (1, 1), (1, 0)])
    settings: dict[str, Any] = {"runs": runs, "steps": steps, "seed": seed}
    sgd = compare(descent, noise, 0.0, schedule=Schedule(1, 1, 2), bounds=(-0.9, 0.9), **settings)
    stable = sgd.prediction.limits[0].place.points[0, 0]
    gap = measure_gap(loss, noise, stable, seed=seed)
    minima = _minima(loss, noise, min(runs, 6), min(steps, 3000), seed, bounds=[(-0.9, 0.9)])
    assert gap.exact is not None
    checks = [
        mean_check("SGD", stable, sgd.true.final),
        Check("gradient gap there", gap.exact[0], gap.gap[0], gap.low[0], gap.high[0]),
        mean_check("SPSA", mu / (1 - 2 * epsilon), minima),
    ]
    return ScenarioEvidence(checks, lambda: sgd._figures()[:1] + gap._figures(), gap._statements())


def settling(keep: float = 0.8, *, runs: int, steps: int, seed: int) -> ScenarioEvidence:
    """Finite differences find the optimum only if the noise settles at each point.

    F = x²/2 − z, and z is kept with chance `keep` or redrawn from Bernoulli(¼ + x/2). The optimum
    is ½. After m steps of settling the differences lead to (1 − keepᵐ)/2.
    """
    noise, checks = responsive(keep), []
    for m in sorted({0, 1, 5, settling_time(noise)}):
        with warnings.catch_warnings():  # too short a wait is the point here
            warnings.simplefilter("ignore", TrainmemWarning)
            minima = _minima(tilted_loss, noise, runs, steps, seed, settle=m)
        checks.append(mean_check(f"m = {m}", (1 - keep**m) / 2, minima))
    return ScenarioEvidence(checks, lambda: _bars(checks, "Steps of settling"))


def estimators(keep: float = 0.3, *, runs: int, steps: int, seed: int) -> ScenarioEvidence:
    """With a measured settling time, all four gradient-free estimators find the optimum.

    F = x²/2 − z, and z is kept with chance `keep` or redrawn from Bernoulli(¼ + x/2). The optimum
    is ½, and SGD would find 0.
    """
    noise = responsive(keep)
    checks = [
        mean_check(method, 0.5, _minima(tilted_loss, noise, runs, steps, seed, method=method))
        for method in ESTIMATORS
    ]
    return ScenarioEvidence(checks, lambda: _bars(checks, "Four estimators"))


def q_learning(discount: float = 0.5, **options: Any) -> ScenarioEvidence:
    """Q-learning on features converges to the mimic's values, not the true ones.

    A hidden cycle of three states is seen as A, A, B, with reward 1 in B.
    """
    cycle = np.roll(np.eye(3), 1, axis=1)
    learned = aggregation.q_learning(cycle, [0, 0, 1], [0, 0, 1], discount=discount, **options)
    ends = learned.simulation.final
    checks = [
        mean_check(f"Q({n})", learned.predicted[i, 0], ends[:, i]) for i, n in enumerate("AB")
    ]
    return ScenarioEvidence.of(learned, checks)


def policy_gradient(penalty: float = 0.02, **options: Any) -> ScenarioEvidence:
    """An actor–critic on features follows the mimic's gradient, not the true one.

    Two states look the same. Action 0 pays 0.3 and leads to the poor one. Action 1 pays nothing
    now and leads to the rich one, which pays 1 more. The critic cannot see that.
    """
    moves, rewards = [np.eye(2), np.eye(2)], [[0.3, 0.0], [1.3, 1.0]]
    learned = aggregation.policy_gradient(moves, rewards, [0, 0], penalty=penalty, **options)
    logits = learned.simulation.final
    patient = 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))
    return ScenarioEvidence.of(
        learned, [mean_check("chance of action 1", learned.predicted[0, 1], patient)]
    )
