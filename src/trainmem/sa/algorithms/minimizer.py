"""Minimise a noisy function from its values, letting the noise settle at each point tried."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult

from trainmem.errors import InputError, check_choice, check_count, warn
from trainmem.sa.algorithms.estimators import ESTIMATORS
from trainmem.sa.noise.source import Noise, Walker, as_point, check_noise, check_range
from trainmem.sa.simulation.iteration import checked_bounds
from trainmem.sa.theory.frozen import reachable_classes, settling_time

GAIN_POWER, WIDTH_POWER = 0.602, 0.101  # Spall's choices


class _Objective:
    """The function at points near x. With noise, all of them branch from one state of it."""

    def __init__(
        self, fun: Any, args: tuple, x0: Any, box: np.ndarray | None, noise: Noise | None, seed: int
    ) -> None:
        self.fun, self.args, self.box, self.scalar = fun, args, box, np.ndim(x0) == 0
        self.rng, self.calls, self.settle = np.random.default_rng([seed, 1]), 0, 0
        self.walker = None if noise is None else Walker(noise, x0, self.rng)

    def inside(self, y: np.ndarray, margin: float = 0.0) -> np.ndarray:
        if self.box is None:
            return y
        margins = np.minimum(margin, (self.box[1] - self.box[0]) / 2)
        return np.clip(y, self.box[0] + margins, self.box[1] - margins)

    def width_at(self, y: np.ndarray, width: float) -> float:
        """Narrower near a bound, so that differences stay centred on y for as long as they can."""
        room = width if self.box is None else np.abs(self.box - y).min()
        return float(np.clip(room, width / 10, width))

    def point(self, y: np.ndarray) -> Any:
        return y[0] if self.scalar else y

    def values(self, points: np.ndarray) -> np.ndarray:
        draws, results = self.rng.bit_generator.state, []
        for x in map(self.point, self.inside(points)):
            if self.walker is None:
                results.append(self.fun(x, *self.args))
            else:
                self.rng.bit_generator.state = draws  # the same draws on every branch
                branch = self.walker.branch()
                results.append(self.fun(x, branch.advance(x, self.settle, self.rng), *self.args))
        self.calls += len(results)
        values = np.array(results, dtype=float).ravel()
        if values.shape != (len(points),) or not np.isfinite(values).all():
            raise InputError(
                f"fun must return one finite number, but near x = {points[0]} it did not; mend it, "
                "or pass bounds."
            )
        return values

    def move_on(self, y: np.ndarray) -> None:
        if self.walker is not None:
            self.walker.advance(self.point(y), max(1, self.settle), self.rng)


def minimize(
    fun: Callable[..., float],
    x0: Any,
    args: tuple = (),
    *,
    method: str = "spsa",
    noise: Noise | None = None,
    settle: int | None = None,
    bounds: Any = None,
    maxiter: int = 2000,
    step: float | None = None,
    delta: float = 0.1,
    callback: Callable[[Any], None] | None = None,
    seed: int = 0,
) -> OptimizeResult:
    """Minimise the mean of a noisy function from its values alone.

    The search follows one run of the noise. If the noise has several closed classes, the result
    holds for one of them, and `message` and a warning say so.

    In d dimensions, a step of "spsa" takes 2 values, along a random ±1 direction, and one of
    "kiefer-wolfowitz" 2d, along each coordinate. "one-point" (Flaxman–Kalai–McMahan, less a
    baseline) takes 1, or 2 after a long move. "gradient-learning" (a single-point variant of
    Mukherjee–Wu–Zhou) fits a plane to 4d + 1.

    All are first-order methods for noisy functions: on a smooth, badly conditioned one,
    `scipy.optimize` is far quicker. The default settling time leaves 1% of the noise's start, and
    so a bias of about 1% of the gradient gap.

    Args:
        fun: `fun(x, *args)`, or with noise `fun(x, z, *args)`.
        x0: The start: a number or a vector.
        args: Further arguments of `fun`.
        method: "spsa", "kiefer-wolfowitz", "one-point" or "gradient-learning".
        noise: The source of Z, which may depend on x.
        settle: How many steps the noise takes at each point before it is evaluated. By default its
            settling time, measured again as x moves. Too few give the point that SGD finds.
        bounds: As in SciPy: a (low, high) pair for each coordinate. `fun` is never called outside.
        maxiter: The number of iterations.
        step: The first step size; later ones fall as (k + 1 + maxiter/100)^-0.602. By default it
            comes from the curvature and slope measured at x0.
        delta: The first width of the differences; later ones fall as (k + 1)^-0.101.
        callback: Called with x after each iteration. It may raise StopIteration.
        seed: For all random draws.

    Returns:
        SciPy's `OptimizeResult`. `x` is the mean of the last quarter of the iterates, `spread`
            their standard deviation, `fun` the mean value at x, and `path` every iterate. `success`
            says that no descent was left to see.

    Example:
        >>> from trainmem import sa
        >>> sa.minimize(lambda x: ((x - 1) ** 2).sum(), [0.0, 3.0], maxiter=500).x.round(1)
        array([1., 1.])
    """
    check_choice("method", method, ESTIMATORS)
    check_count("maxiter", maxiter, 8)
    check_count("seed", seed, 0)
    check_range("delta", delta, 1e-300, 1e300)
    x0 = as_point(x0)
    _check_noise_options(noise, settle)
    args = args if isinstance(args, tuple) else (args,)
    objective = _Objective(fun, args, x0, checked_bounds(_sides(bounds), x0), noise, seed)
    estimator, rng = ESTIMATORS[method], np.random.default_rng(seed)
    path, slopes, baseline = [np.atleast_1d(x0)], [], 0.0

    def gradient(y: np.ndarray, width: float) -> np.ndarray:
        def values_at(offsets: np.ndarray) -> np.ndarray:
            nonlocal baseline
            values = objective.values(objective.inside(y, width) + offsets)
            # A level known from earlier steps adds no bias, and tames the one-point estimator.
            level, baseline = baseline, baseline + 0.3 * (values.mean() - baseline)
            return values - level

        objective.move_on(y)
        return estimator(values_at, len(y), width, rng)

    for k in range(maxiter):
        y = path[-1]
        if noise is not None and k & (k - 1) == 0:  # at 0, 1, 2, 4, 8, ...
            objective.settle = _settling(noise, objective.point(y), settle, k == 0)
        if k == 0:
            baseline = objective.values(y[None])[0]
            spread = np.sqrt(np.mean([(gradient(y, delta) ** 2).sum() for _ in range(20)]))
            first = _first_step(objective, y, delta, spread, rng) if step is None else step
            check_range("step", first, 1e-300, 1e300)
        gain = first * ((1 + maxiter / 100) / (k + 1 + maxiter / 100)) ** GAIN_POWER
        width = objective.width_at(y, delta / (k + 1) ** WIDTH_POWER)
        if method == "one-point" and k and len(y) * np.linalg.norm(y - path[-2]) > width / 4:
            baseline = objective.values(y[None])[0]  # after a long move the old level would swamp g
        move = gain * gradient(y, width)
        reach = max(1.0, np.linalg.norm(y), 10 * delta)  # no single estimate may throw x far
        path.append(objective.inside(y - move * min(1.0, reach / (np.linalg.norm(move) + 1e-300))))
        slopes.append((y - path[-1]) / gain)
        try:
            if callback is not None:
                callback(objective.point(path[-1].copy()))
        except StopIteration:
            break
    return _result(objective, np.array(path), np.array(slopes), spread, maxiter)


def _check_noise_options(noise: Noise | None, settle: int | None) -> None:
    if settle is not None:
        check_count("settle", settle, 0)
    if noise is None and settle is not None:
        raise InputError("settle counts steps of a noise source; pass noise=, or leave it out.")
    if noise is not None:
        check_noise(noise)
        if noise.extent:
            raise InputError(
                "A replayed log cannot respond to x; minimise its mean without noise=."
            )


def _sides(bounds: Any) -> Any:
    if isinstance(bounds, Bounds):
        return bounds.lb, bounds.ub
    return None if bounds is None else np.array(bounds, dtype=object).T


def _settling(noise: Noise, x: Any, chosen: int | None, first: bool) -> int:
    if chosen is None:
        return settling_time(noise, x)
    if (
        first
        and noise.model
        and noise.reads_x
        and chosen < (needed := settling_time(noise, x, tolerance=0.05))
    ):
        warn(
            f"The noise needs at least {needed} steps to settle, and settle is {chosen}. The "
            "result will lie between the optimum and the point that SGD finds, whatever delta is."
        )
    return chosen


def _first_step(
    objective: _Objective, y: np.ndarray, delta: float, spread: float, rng: np.random.Generator
) -> float:
    """Small enough for the curvature, and for a typical estimate to move x by half its scale."""
    width, bends = 5 * delta, []
    centre = objective.inside(y, width)
    for signs in np.where(rng.random((20, len(y))) < 0.5, -width, width):
        objective.move_on(y)
        up, middle, down = objective.values(centre + np.outer([1, 0, -1], signs))
        bends.append((up - 2 * middle + down) / width**2)  # its mean is the Hessian's trace
    curvature = abs(np.mean(bends)) + np.std(bends) / np.sqrt(len(bends))
    reach = max(1.0, float(np.linalg.norm(y)), 10 * delta)
    return 0.5 / max(curvature, spread / reach, 1e-12)


def _scope(walker: Walker, x: Any) -> str | None:
    """Say so if other runs of the noise are known to settle into other distributions."""
    noise = walker.noise
    if noise.limit_laws is not None and noise.limit_laws.continuum:
        return (
            "The noise settles into one of a continuum of components, and this minimum holds for "
            "the one that this run drew. Another seed gives another."
        )
    classes = [] if noise.model is None else reachable_classes(noise.model, x)
    if len(classes) < 2:
        return None
    reached = next(
        (
            f"class {number}, which has probability {chance:.3g}"
            for number, (distribution, chance) in enumerate(classes, start=1)
            if distribution[walker.state]
        ),
        "this run, which has reached none of them yet",
    )
    return (
        f"The noise can end in {len(classes)} closed classes, and this minimum holds only for "
        f"{reached}. Another seed may give another class; start the noise in each to find them all."
    )


def _result(
    objective: _Objective, path: np.ndarray, slopes: np.ndarray, spread: float, maxiter: int
) -> OptimizeResult:
    late = slopes[-max(2, len(slopes) // 4) :]
    y, values = path[-len(late) :].mean(axis=0), []
    for _ in range(20 if objective.walker is None else 200):
        objective.move_on(y)
        values.append(objective.values(y[None])[0])
    room = 3 * late.std(axis=0) / np.sqrt(len(late)) + 1e-4 * spread
    level = bool((np.abs(late.mean(axis=0)) <= room).all())
    status = 99 if len(slopes) < maxiter else 0 if level else 1
    message = {
        0: "No further descent could be seen.",
        1: "Still descending after maxiter iterations; raise maxiter or step.",
        99: "The callback raised StopIteration.",
    }[status]
    if objective.walker is not None and (scope := _scope(objective.walker, objective.point(y))):
        warn(scope)
        message += f" {scope}"
    elif objective.walker is not None and objective.walker.noise.model is None:
        message += " This is for one run of the noise; try other seeds to see whether all agree."
    return OptimizeResult(
        x=objective.point(y),
        fun=float(np.mean(values)),
        success=status == 0,
        status=status,
        message=message,
        nit=len(slopes),
        nfev=objective.calls,
        spread=objective.point(path[-len(late) :].std(axis=0)),
        settle=objective.settle,
        path=path[:, 0] if objective.scalar else path,
    )
