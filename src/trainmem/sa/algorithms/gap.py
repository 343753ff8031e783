"""The gradient gap: when Z's distribution depends on x, E ∇F(x, Z) is not ∇ E F(x, Z)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.errors import check_count, warn
from trainmem.sa.noise.source import FiniteModel, Noise, Point, as_point, check_noise, check_range
from trainmem.sa.results import ApproximationResult, Figures, Rows, point_text
from trainmem.sa.simulation.iteration import sample
from trainmem.sa.theory.frozen import long_run_shares, reachable_classes, settling_time
from trainmem.stats.intervals import t_interval

Loss = Callable[[Point, Any], float]


@dataclass(frozen=True, repr=False, eq=False)
class GradientGap(ApproximationResult):
    """Measured at one x, by coordinate. `exact` is the gap in closed form, for a finite source.

    All are averages over the noise's classes. `by_class` has a row with each one's exact gap.
    """

    title = "The gradient gap"
    mean_gradient: np.ndarray  # E ∇F: what SGD follows
    gradient_of_mean: np.ndarray  # ∇ E F: what leads to the optimum
    low: np.ndarray
    high: np.ndarray
    exact: np.ndarray | None
    cautions: list[str]
    by_class: np.ndarray | None = None
    runs_differ: bool = False  # in their gaps

    @property
    def gap(self) -> np.ndarray:
        return self.gradient_of_mean - self.mean_gradient

    def _statements(self) -> list[tuple[str, str, str]]:
        detail = (
            f"SGD follows {point_text(self.mean_gradient)}; the long-run loss has gradient "
            f"{point_text(self.gradient_of_mean)}. The intervals, which are for the central "
            "difference at delta, hold jointly at 95%."
        )
        answer = "No gap was found."
        if self.runs_differ:
            answer = "No: the gap depends on the class of the noise that a run is in."
            detail = f"These are averages over all runs, in which gaps can cancel. {detail}"
            if self.by_class is not None:
                detail = f"By class it is {'; '.join(map(point_text, self.by_class[:8]))}. {detail}"
        elif self.exact is not None:
            if self.exact.any():
                answer = f"No: they differ by {point_text(self.exact)}."
        elif ((self.low > 0) | (self.high < 0)).any():
            answer = f"No: they differ by {point_text(self.gap)}."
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
        by_class = None if self.by_class is None else self.by_class.tolist()
        columns = {name: values.tolist() for name, values in self._columns().items()}
        return columns | {"by_class": by_class}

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
    """Measure how far the gradient that SGD follows is from that of the long-run loss.

    They differ when the noise depends on x. The gap is how the mean loss at x changes when only
    the noise moves to x ± delta, on runs that share their random draws.

    The gap is averaged over the noise's classes. For a finite source, `by_class` has each one's.

    Args:
        loss: The loss `loss(x, z)`.
        noise: The source of Z.
        x: Where to measure: a number or a vector.
        delta: Half the width of the central difference.
        steps: How many steps each run is averaged over.
        runs: How many independent runs.
        settle: How many steps each run first waits. By default the noise's settling time.
        seed: For all random draws.

    Returns:
        A result with `mean_gradient`, `gradient_of_mean`, and their difference `gap` between `low`
            and `high`. For a finite source, `exact` is the gap in closed form.

    Example:
        >>> from trainmem import sa
        >>> responsive = sa.markov(lambda x: [[0.75 - x / 2, 0.25 + x / 2]] * 2, states=2)
        >>> found = sa.gradient_gap(lambda x, z: x * x / 2 - z, responsive, 0.0, steps=20, runs=4)
        >>> found.exact.round(3).tolist()
        [-0.5]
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
    slopes, gaps, thirds = [], [], []
    for u in units:
        slopes.append(
            (_losses(loss, x + tiny * u, here) - _losses(loss, x - tiny * u, here)).mean()
        )
        up, down = (_losses(loss, x, draws(x + s * delta * u)) for s in (1, -1))
        by_step = (up - down) / (2 * delta)
        gaps.append(by_step.mean(axis=1))
        third = max(1, steps // 3)
        thirds.append((by_step[:, :third].mean(axis=1), by_step[:, -third:].mean(axis=1)))
    sgd = np.array(slopes) / (2 * tiny)
    gap, low, high = np.array([t_interval(g, 1 - 0.05 / len(units))[:3] for g in gaps]).T
    exact = by_class = None
    if model := noise.model:
        starts = [model.initial, *(distribution for distribution, _ in reachable_classes(model, x))]
        gradients = np.array([_exact(loss, model, x, start, units, tiny) for start in starts])
        exact, by_class = gradients[0], gradients[1:]
        differ = not np.allclose(by_class, by_class[0], rtol=1e-4, atol=0)
    else:
        differ = any(_persists(*pair, len(units)) for pair in thirds)
    cautions = ["A replayed log cannot respond to x, so it shows no gap."] if noise.extent else []
    for caution in cautions:
        warn(caution)
    return GradientGap(sgd, sgd + gap, low, high, exact, cautions, by_class, differ)


def _exact(
    loss: Loss, model: FiniteModel, x: Point, start: np.ndarray, units: list[Point], tiny: float
) -> np.ndarray:
    """The gap for noise from this start. What is no more than rounding counts as none."""
    losses = np.array([loss(x, value) for value in model.values])[model.symbols]
    means = [
        [long_run_shares(model.matrix(x + s * tiny * u), start) @ losses for s in (1, -1)]
        for u in units
    ]
    change = -np.diff(means, axis=1)[:, 0]
    return np.where(np.abs(change) > 1e-14 * np.abs(losses).max(), change / (2 * tiny), 0.0)


def _persists(early: np.ndarray, late: np.ndarray, tests: int) -> bool:
    """Whether a run's gap in its first third foretells that in its last."""
    products = (early - early.mean()) * (late - late.mean())
    return len(products) > 4 and t_interval(products, 1 - 0.02 / tests).low > 0


def _losses(loss: Loss, x: Point, draws: np.ndarray) -> np.ndarray:
    """The loss at each step of each run, calling the function once for each distinct z."""
    flat = draws.reshape(-1, *draws.shape[2:])
    distinct, index = np.unique(flat, axis=0 if flat.ndim > 1 else None, return_inverse=True)
    return np.array([loss(x, z) for z in distinct], dtype=float)[index].reshape(draws.shape[:2])
