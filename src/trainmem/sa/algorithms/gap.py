"""The gradient gap: when Z's law depends on x, E ∇F(x, Z) is not ∇ E F(x, Z)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.errors import check_count
from trainmem.sa.noise.source import Noise, Point, as_point, check_noise, check_range
from trainmem.sa.results import Figures, Result, Rows, point_text
from trainmem.sa.simulation.iteration import sample
from trainmem.sa.theory.frozen import long_run_law, settling_time
from trainmem.stats.intervals import t_interval

Loss = Callable[[Point, Any], float]


@dataclass(frozen=True, repr=False, eq=False)
class GradientGap(Result):
    """Measured at one x, by coordinate. `exact` is the gap in closed form, for a finite source."""

    title = "The gradient gap"
    mean_gradient: np.ndarray  # E ∇F: what SGD follows
    gradient_of_mean: np.ndarray  # ∇ E F: what leads to the optimum
    low: np.ndarray
    high: np.ndarray
    exact: np.ndarray | None
    cautions: list[str]

    @property
    def gap(self) -> np.ndarray:
        return self.gradient_of_mean - self.mean_gradient

    def _statements(self) -> list[tuple[str, str, str]]:
        found = ((self.low > 0) | (self.high < 0)).any()
        answer = f"No: they differ by {point_text(self.gap)}." if found else "No gap was found."
        detail = (
            f"SGD follows {point_text(self.mean_gradient)}; the long-run loss has gradient "
            f"{point_text(self.gradient_of_mean)}. The intervals hold jointly at 95%."
        )
        return [("Does SGD follow the gradient of the long-run loss?", answer, detail)]

    def _columns(self) -> dict[str, np.ndarray]:
        names = ["mean_gradient", "gradient_of_mean", "gap", "low", "high", "exact"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _rows(self) -> Rows:
        columns = self._columns()
        return [
            {"coordinate": i} | {name: float(values[i]) for name, values in columns.items()}
            for i in range(len(self.gap))
        ]

    def _numbers(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in self._columns().items()}

    def _figures(self) -> Figures:
        from trainmem.sa.plots import bars

        series = {
            "mean gradient": self.mean_gradient,
            "gradient of the mean": self.gradient_of_mean,
        }
        labels = [f"x[{index}]" for index in range(len(self.gap))]
        return [(bars(labels, series, "Two gradients", "slope"), "SGD follows the mean gradient.")]


def gradient_gap(
    loss: Loss,
    noise: Noise,
    x: Any,
    *,
    delta: float = 0.05,
    steps: int = 2000,
    runs: int = 50,
    settle: int | None = None,
    seed: int = 0,
) -> GradientGap:
    """Measure both gradients of `loss(x, z)` at x.

    The gap is how the mean loss at x changes when only the noise moves to x ± delta: a central
    difference, on runs that share their random draws. Each run first settles for `settle` steps
    (measured by default), and is then averaged over `steps`.
    """
    check_noise(noise)
    check_count("runs", runs, 2)
    check_count("steps", steps)
    check_range("delta", delta, 1e-300, 1e300)
    x = as_point(x, "x")
    wait = settling_time(noise, x, tolerance=1e-4, seed=seed) if settle is None else settle
    check_count("settle", wait, 0)
    units = list(np.eye(np.size(x)).reshape(np.size(x), *np.shape(x)))

    def draws(at: Point) -> np.ndarray:
        return sample(noise, wait + steps, runs=runs, x=at, seed=seed)[:, wait:]

    here, tiny = draws(x), 1e-6 * max(1.0, np.abs(x).max())
    slopes = [_means(loss, x + tiny * u, here) - _means(loss, x - tiny * u, here) for u in units]
    sides = [[_means(loss, x, draws(x + s * delta * u)) for s in (1, -1)] for u in units]
    gaps = np.array([(up - down) / (2 * delta) for up, down in sides])
    sgd = np.mean(slopes, axis=1) / (2 * tiny)
    gap, low, high = np.array([t_interval(g, 1 - 0.05 / len(units))[:3] for g in gaps]).T
    exact = None
    if model := noise.model:
        losses = np.array([loss(x, value) for value in model.values])[model.symbols]
        means = [
            [long_run_law(model.matrix(x + s * tiny * u), model.initial) @ losses for s in (1, -1)]
            for u in units
        ]
        exact = -np.diff(means, axis=1)[:, 0] / (2 * tiny)
    return GradientGap(sgd, sgd + gap, low, high, exact, [])


def _means(loss: Loss, x: Point, draws: np.ndarray) -> np.ndarray:
    """Each run's mean loss, calling the function once for each distinct z."""
    flat = draws.reshape(-1, *draws.shape[2:])
    distinct, index = np.unique(flat, axis=0 if flat.ndim > 1 else None, return_inverse=True)
    return np.array([loss(x, z) for z in distinct])[index].reshape(draws.shape[:2]).mean(axis=1)
