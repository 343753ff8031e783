"""The iteration x(n+1) = x(n) + a(n)·(h(x(n), Z(n)) + M(n+1)), over many runs at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count, warn
from trainmem.report.text import counted
from trainmem.sa.noise.source import (
    Noise,
    Point,
    Walker,
    as_point,
    check_noise,
    check_range,
    unused,
)
from trainmem.sa.simulation import loops
from trainmem.sa.simulation.result import Simulation
from trainmem.sa.simulation.schedules import step_sizes

MAX_STEPS, MAX_NUMBERS = 100_000_000, 250_000_000
Update = Callable[[Point, Any], Any]


@dataclass(frozen=True)
class Problem:
    """An iteration apart from its noise, checked and ready to run."""

    h: Update
    x0: Point
    gains: np.ndarray
    runs: int
    momentum: float
    martingale: Any
    bounds: np.ndarray | None
    project: Callable[[Point], Point] | None
    kept: np.ndarray
    diverge_at: float
    seed: int
    threads: int | None
    compile: bool
    cautions: list[str]

    @property
    def steps(self) -> int:
        return self.gains.shape[1]

    @property
    def times(self) -> np.ndarray:
        """The ODE's clock at the steps kept: the sum of the effective step sizes so far."""
        return np.append(0, np.cumsum(self.effective_steps))[self.kept]

    @cached_property
    def effective_steps(self) -> np.ndarray:
        """The mean step size at each n. Momentum β acts as a step of a/(1 − β)."""
        return self.gains.mean(axis=0) / (1 - self.momentum)

    @cached_property
    def constant_step(self) -> bool:
        return bool(self.gains.min() == self.gains.max() > 0)

    def point(self, y: np.ndarray) -> Point:
        """A vector in the form that the user's functions take."""
        return np.array(y, dtype=float) if np.ndim(self.x0) else y[0]


def problem(
    h: Update,
    noise: Noise,
    x0: Any,
    *,
    steps: int,
    runs: int,
    schedule: Any,
    momentum: float,
    martingale: Any,
    bounds: Any,
    project: Callable[[Point], Point] | None,
    keep: Any,
    diverge_at: float,
    seed: int,
    threads: int | None,
    compile: bool,
) -> Problem:
    check_sizes(runs, steps, seed)
    check_noise(noise, steps)
    if threads is not None:
        check_count("threads", threads)
    x0, kept = as_point(x0), _kept_steps(keep, steps)
    check_numbers(runs * len(kept) * np.size(x0), "lower runs or keep")
    if not callable(martingale):
        martingale = check_range("martingale", martingale, 0, 1e300)
    limit = check_range("diverge_at", diverge_at, 0, 1e300) * max(1.0, float(np.abs(x0).sum()))
    momentum = check_range("momentum", momentum, 0, 0.999999)
    gains, cautions = step_sizes(schedule, steps, runs)
    rng = np.random.default_rng(seed)
    if noise.model:
        noise.model.matrix(x0)
    _check_shape("h(x, z)", h, x0, Walker(noise, x0, rng).z)
    if callable(martingale):
        _check_shape("martingale(x, rng)", martingale, x0, rng)
    if project is not None:
        _check_shape("project(x)", project, x0)
    box = checked_bounds(bounds, x0)
    settings = kept, limit, seed, threads, compile, cautions
    return Problem(h, x0, gains, runs, momentum, martingale, box, project, *settings)


def check_sizes(runs: int, steps: int, seed: int) -> None:
    check_count("runs", runs)
    check_count("steps", steps)
    check_count("seed", seed, 0)
    if steps > MAX_STEPS:
        raise InputError(f"{steps:,} steps are over the limit of {MAX_STEPS:,}; lower steps.")


def check_numbers(count: int, fix: str) -> None:
    if count > MAX_NUMBERS:
        raise InputError(
            f"That would store {count:,} numbers; the limit is {MAX_NUMBERS:,}: {fix}."
        )


def _check_shape(name: str, function: Any, x0: Point, *more: Any) -> None:
    if not callable(function):
        raise InputError(f"{name} must be a function, not {function!r}.")
    result = function(x0.copy(), *more)
    if result is None or np.shape(result) != np.shape(x0):
        shape = "nothing" if result is None else f"shape {np.shape(result)}"
        raise InputError(f"{name} returned {shape}; it must have the shape of x0, {np.shape(x0)}.")


def checked_bounds(bounds: Any, x0: Point) -> np.ndarray | None:
    if bounds is None:
        return None
    try:
        low, high = (np.broadcast_to(np.array(side, dtype=float), np.size(x0)) for side in bounds)
    except (TypeError, ValueError):
        raise InputError("bounds must be (low, high), each a number or like x0.") from None
    box = np.array([np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)])
    if not ((box[0] <= x0) & (x0 <= box[1])).all():
        raise InputError(f"x0 = {x0} lies outside the bounds; move it, or widen them.")
    return box


def _kept_steps(keep: Any, steps: int) -> np.ndarray:
    if np.ndim(keep) == 0:
        check_count("keep", keep)
        keep = np.arange(steps) if keep >= steps else np.geomspace(1, steps, keep).round()
    elif (
        not np.isin(np.clip(keep, 0, steps).astype(int), keep).all() or max(keep, default=0) > steps
    ):
        raise InputError(f"keep must be a count, or a list of steps from 0 to {steps:,}.")
    return np.union1d(keep, [0, steps]).astype(np.int64)


def simulate(
    h: Update,
    noise: Noise,
    x0: Any,
    *,
    steps: int = 10_000,
    runs: int = 200,
    schedule: Any = None,
    momentum: float = 0.0,
    martingale: Any = 0.0,
    bounds: Any = None,
    project: Callable[[Point], Point] | None = None,
    keep: Any = 200,
    diverge_at: float = 1e12,
    seed: int = 0,
    threads: int | None = None,
    compile: bool = True,
) -> Simulation:
    """Run x(n+1) = x(n) + a(n)·(h(x(n), Z(n)) + M(n+1)) many times.

    x is a float if `x0` is a number, and an array otherwise. For a vector, `h` is faster if it
    returns a tuple. Momentum keeps the limit, and acts as a step of a/(1 − β). Step sizes that
    break the Robbins–Monro conditions give a warning.

    Args:
        h: The update `h(x, z)`, such as minus a gradient. It returns the shape of x, and must not
            change x.
        noise: The source of Z, such as `sa.markov(matrix)`.
        x0: The start: a number or a vector.
        steps: The length of each run.
        runs: How many independent runs.
        schedule: The step sizes a(n): a `Schedule`, a constant, a function of n, or an array of
            shape (steps,) or (runs, steps). The default is 1/(n + 1).
        momentum: β in v ← β·v + h + M, then x ← x + a·v, as in `torch.optim.SGD`.
        martingale: The standard deviation of Gaussian M, or a function `(x, rng)` of mean zero.
        bounds: A box `(low, high)` that x is clipped to after each step.
        project: A function of x that is applied after each step, and after `bounds`.
        keep: How many steps of each path to store, evenly in log n; or a list of steps.
        diverge_at: A run is stopped and flagged once |x| passes this many times max(1, |x0|).
        seed: For all random draws.
        threads: All cores by default. The result does not depend on it.
        compile: False runs plain Python in place of numba, with the same result.

    Returns:
        The runs. `final` is where each ended, and `paths[run, i]` is x at `steps[i]`.

    Example:
        >>> from trainmem import sa
        >>> coin = sa.markov([0.25, 0.75])
        >>> runs = sa.simulate(lambda x, z: z - x, coin, 0.0, steps=500, runs=20, compile=False)
        >>> round(float(runs.final.mean()), 2)
        0.75
    """
    result = run(problem(**locals()), noise)
    for caution in result.cautions:
        warn(caution)
    return result


def run(task: Problem, noise: Noise) -> Simulation:
    paths = np.full((task.runs, len(task.kept), np.size(task.x0)), np.nan)
    paths[:, 0] = task.x0
    diverged_at = np.zeros(task.runs, dtype=np.int64)
    own_martingale = callable(task.martingale)
    parts = (
        noise.start,
        noise.step,
        noise.user,
        loops.read_state if noise.values is None else loops.read_value,
        task.h,
        task.martingale if own_martingale else unused,
        task.project or loops.unchanged,
        *loops.arithmetic(bool(np.ndim(task.x0)), task.martingale, task.bounds is not None),
    )
    sigma = 0.0 if own_martingale else task.martingale
    arguments = (noise.table, noise.values, noise.memory, task.gains, task.kept, task.bounds, sigma)
    fallback = loops.run_loop(
        loops.iteration_loop,
        parts,
        (*arguments, task.momentum, task.diverge_at, paths, diverged_at),
        runs=task.runs,
        steps=task.steps,
        seed=task.seed,
        threads=task.threads,
        compile=task.compile,
    )
    cautions = [*task.cautions, *fallback, *_runaway(paths, task.kept, diverged_at)]
    if noise.extent and task.runs > noise.extent[0] and not task.martingale:
        cautions.append(
            f"The log holds {counted(noise.extent[0], 'run')}, so the {task.runs:,} simulated runs "
            f"repeat them and understate the error. Pass runs={noise.extent[0]}."
        )
    paths = paths if np.ndim(task.x0) else paths[..., 0]
    compiled = task.compile and not fallback
    return Simulation(task.kept, task.times, paths, diverged_at, compiled, cautions)


def _runaway(paths: np.ndarray, kept: np.ndarray, diverged_at: np.ndarray) -> list[str]:
    if diverged_at.any():
        return [
            f"{np.count_nonzero(diverged_at):,} of {len(paths):,} runs diverged, the first at step "
            f"{diverged_at[diverged_at > 0].min():,}; their paths end in NaN. Use smaller steps, "
            "or bounds."
        ]
    sizes = np.abs(paths[:, np.searchsorted(kept, kept[-1] // np.array([8, 4, 2, 1]))]).sum(axis=2)
    large = sizes[:, -1] > 100 * max(1.0, np.abs(paths[0, 0]).sum())
    growing = large & (sizes[:, 1:] > 1.3 * sizes[:, :-1]).all(axis=1)
    if growing.mean() < 0.25:
        return []
    return [f"{growing.sum():,} of {len(paths):,} runs were still growing fast, and may diverge."]


def sample(
    noise: Noise, steps: int, *, runs: int = 1, x: Any = 0.0, seed: int = 0, compile: bool = True
) -> np.ndarray:
    """Draw paths of a noise source, with x held still.

    Args:
        noise: The source.
        steps: The length of each path.
        runs: How many independent paths.
        x: Where x is held, for noise that depends on it.
        seed: For all random draws.
        compile: False runs plain Python in place of numba, with the same result.

    Returns:
        Z(0), ..., Z(steps − 1) in an array of shape (runs, steps), or (runs, steps, d).

    Example:
        >>> from trainmem import sa
        >>> sa.sample(sa.markov([[0, 1], [1, 0]], start=0), 5).tolist()
        [[0, 1, 0, 1, 0]]
    """
    check_sizes(runs, steps, seed)
    check_noise(noise, steps)
    x = as_point(x, "x")
    if noise.model:
        noise.model.matrix(x)
    shape = np.shape(Walker(noise, x, np.random.default_rng(0)).state)
    check_numbers(runs * steps * int(np.prod(shape)), "lower runs or steps")
    states = np.empty((runs, steps, *shape), dtype=float if noise.values is None else np.int64)
    for caution in loops.run_loop(
        loops.sampling_loop,
        (noise.start, noise.step, noise.user),
        (noise.table, noise.memory, x, states),
        runs=runs,
        steps=steps,
        seed=seed,
        threads=None,
        compile=compile and runs * steps > 20_000,  # below that, compiling takes longer
    ):
        warn(caution)
    if noise.values is not None:
        return noise.values[states]
    whole = isinstance(noise.table[0], np.integer) and not (states % 1).any()
    return states.astype(np.int64) if whole else states
