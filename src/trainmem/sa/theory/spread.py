"""How far runs sit from a stable limit: the covariance of x, and the shift of its mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainmem.sa.noise.source import FiniteModel, Noise
from trainmem.sa.simulation.iteration import Problem
from trainmem.sa.theory import covariances
from trainmem.sa.theory.covariances import Covariances
from trainmem.sa.theory.frozen import long_run_shares
from trainmem.sa.theory.moments import Linear, final_covariance, solvable, stationary_moments
from trainmem.sa.theory.ode import Field, GaveUp
from trainmem.sa.theory.regimes import NoiseRegime
from trainmem.streams.chain import communicating_sets

TOLERANCE = 0.2  # the relative error that an approximation may have without a caution
MARTINGALE_DRAWS = 20_000
UNSTABLE = "The step is too large: the variance grows without bound. Lower it, or the momentum."
NOT_SMOOTH = "The mean of h is far from linear over the distance that the noise moves x."


@dataclass(frozen=True)
class Spread:
    """Without a covariance, `note` says why. `doubt` says which condition of the method fails."""

    covariance: np.ndarray | None = None
    independent: np.ndarray | None = None  # the covariance if each Z were drawn afresh
    shift: np.ndarray | None = None
    exact: bool = False
    note: str = ""
    doubt: str = ""

    @property
    def times_independent(self) -> float | None:
        if self.covariance is None or self.independent is None or not self.independent.any():
            return None
        return float(np.trace(self.covariance) / np.trace(self.independent))


def spread_at(y: np.ndarray, classes: Sequence[tuple[NoiseRegime, Field]], noise: Noise) -> Spread:
    """Over all the classes of the noise whose runs end at y."""
    classes = [noise_class for noise_class in classes if noise_class[0].probability] or classes
    try:
        with np.errstate(all="ignore"):
            parts = [_in_class(y, regime, field, noise) for regime, field in classes]
    except (GaveUp, ArithmeticError, ValueError):
        return Spread(note="h or the noise is not defined on every side of the limit.")
    unknown = [part for part in parts if part.covariance is None]
    if unknown or len(parts) == 1:
        return (unknown or parts)[0]
    weights = [regime.probability or 1.0 for regime, _ in classes]

    def mean(name: str) -> np.ndarray | None:
        values = [getattr(part, name) for part in parts]
        return None if any(x is None for x in values) else np.average(values, 0, weights)

    covariance, shift = mean("covariance"), mean("shift")
    if covariance is not None and shift is not None:
        shifts = np.array([part.shift for part in parts])
        covariance = covariance + np.cov(shifts.T, aweights=weights, ddof=0)
    exact, doubt = all(part.exact for part in parts), max(part.doubt for part in parts)
    note = max(part.note for part in parts)
    return Spread(covariance, mean("independent"), shift, exact, note, doubt)


def _in_class(y: np.ndarray, regime: NoiseRegime, field: Field, noise: Noise) -> Spread:
    task = field.task
    if any(not np.allclose(field.projected(p), p, 0, 1e-12) for p in _around(y, _nudges(y))):
        return Spread(note="The limit lies on the boundary of the region that x is kept in.")
    slope = _slope(field, y)
    if np.linalg.eigvals(slope).real.max() > -1e-6 * max(np.abs(slope).max(), 1e-3):
        return Spread(note=NOT_SMOOTH)
    if np.abs(_slope(field, y, 10) - slope).max() > 0.5 * np.abs(slope).max():
        return Spread(note="The mean of h jumps at the limit, so it has no slope to predict from.")
    extra = _martingale_covariance(task, y)
    if noise.model and regime.hidden_shares is not None:
        spread = _for_chain(
            y, field, slope, extra, noise.model, regime.hidden_shares, noise.reads_x
        )
    elif regime.draws is not None and (sums := _sampled(task, y, regime.draws)):
        spread = _from_long_run(task, slope, sums.plus(extra))
    else:
        return Spread(note="The noise's correlations fade too slowly to be summed.")
    return _checked(spread, field, y, slope)


def _nudges(y: np.ndarray) -> np.ndarray:
    return 1e-5 * np.diag(np.maximum(1.0, np.abs(y)))


def _around(y: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return y + np.vstack([offsets, -offsets])


def _slope(function: Callable, y: np.ndarray, widen: float = 1.0) -> np.ndarray:
    """Central differences. The last axis is the coordinate that was moved."""
    moves = widen * _nudges(y)
    return np.stack([(function(y + d) - function(y - d)) / (2 * d.sum()) for d in moves], axis=-1)


def _axes(covariance: np.ndarray) -> np.ndarray:
    """One standard deviation along each principal axis, as rows."""
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0))).T


def _drifts(task: Problem, y: np.ndarray, values: np.ndarray) -> np.ndarray:
    drifts = np.array([task.h(task.point(y), value) for value in values], dtype=float)
    if not np.isfinite(drifts).all():
        raise GaveUp
    return drifts.reshape(len(values), len(y))


def _martingale_covariance(task: Problem, y: np.ndarray) -> np.ndarray:
    if not callable(task.martingale):
        return task.martingale**2 * np.eye(len(y))
    rng, x = np.random.default_rng([task.seed, MARTINGALE_DRAWS, 1]), task.point(y)
    draws = np.reshape([task.martingale(x, rng) for _ in range(MARTINGALE_DRAWS)], (-1, len(y)))
    return draws.T @ draws / len(draws)


def _sampled(task: Problem, y: np.ndarray, draws: np.ndarray) -> Covariances | None:
    flat = draws.reshape(-1, *draws.shape[2:])
    distinct, index = np.unique(flat, axis=0 if flat.ndim > 1 else None, return_inverse=True)
    return covariances.of_paths(_drifts(task, y, distinct)[index.reshape(draws.shape[:2])])


def _for_chain(
    y: np.ndarray,
    field: Field,
    slope: np.ndarray,
    extra: np.ndarray,
    model: FiniteModel,
    start: np.ndarray,
    reads_x: bool,
) -> Spread:
    task, whole = field.task, model.matrix(field.task.point(y))
    shares = long_run_shares(whole, start)
    members = np.flatnonzero(shares)
    matrix, shares = whole[np.ix_(members, members)], shares[members]
    if len(communicating_sets(matrix, closed=True)) > 1:
        return Spread(note="The noise's class has split by the time x reaches the limit.")
    values = model.values[model.symbols[members]]
    if task.constant_step and not reads_x and solvable(len(members), len(y), task.momentum):
        return _by_state(task, y, matrix, shares, values, extra)
    sums = covariances.of_chain(matrix, shares, _drifts(task, y, values))
    return _from_long_run(task, slope, sums.plus(extra))


def _by_state(
    task: Problem,
    y: np.ndarray,
    matrix: np.ndarray,
    shares: np.ndarray,
    values: np.ndarray,
    extra: np.ndarray,
) -> Spread:
    """From the moments in each state of the noise, which is exact if h is linear in x."""

    def h(at: np.ndarray) -> np.ndarray:
        return _drifts(task, at, values)

    step, system = float(task.gains[0, 0]), Linear(matrix, shares, h(y), _slope(h, y), extra)
    if (moments := stationary_moments(system, step, task.momentum)) is None:
        return Spread(note=UNSTABLE, doubt=UNSTABLE)
    shift, covariance = moments
    afresh = replace(system, matrix=np.broadcast_to(shares, matrix.shape))
    independent = (stationary_moments(afresh, step, task.momentum) or (None, None))[1]

    def bends(reach: float) -> np.ndarray:
        points = _around(y + shift, reach * _axes(covariance))
        return np.array([h(p) - system.drifts - system.slopes @ (p - y) for p in points])

    size = np.abs(system.slopes).max() * np.sqrt(np.trace(covariance))
    linear = np.abs(bends(3)).max() <= 1e-6 * size + 1e-12
    if not linear:  # curvature shifts the mean too; these points have the covariance of x
        curved = replace(system, drifts=system.drifts + bends(np.sqrt(len(y))).mean(axis=0))
        shift = (stationary_moments(curved, step, task.momentum) or moments)[0]
    note = "" if linear else "h is not linear, so this holds to first order in the step size."
    return Spread(covariance, independent, shift, linear and not callable(task.martingale), note)


def _from_long_run(task: Problem, slope: np.ndarray, sums: Covariances) -> Spread:
    """As if the noise were independent with its long-run covariance. It must mix quickly."""
    rates, steps = -np.linalg.eigvals(slope), task.effective_steps
    lag = sums.lagged / max(np.trace(sums.long_run), 1e-300)
    note, noises = "This is from the noise's long-run covariance.", (sums.long_run, sums.at_once)
    if task.constant_step:
        step = float(task.gains[0, 0])
        moments = [
            stationary_moments(Linear.averaged(slope, x), step, task.momentum) for x in noises
        ]
        if moments[0] is None or moments[1] is None:
            return Spread(note=UNSTABLE, doubt=UNSTABLE)
        covariance, independent = moments[0][1], moments[1][1]
        pace = np.abs(rates).max()
        too_fast = lag * min(steps[0] * pace, np.sqrt(step * pace)) > TOLERANCE
        note += " That does not give the shift of the mean, which is of the order of the step."
    else:
        if slow := _slower_than_the_noise(rates.real.min(), steps):
            return Spread(note=slow)
        totals, levels = _stretches(task)
        covariance, independent = (final_covariance(slope, x, totals, levels) for x in noises)
        # The formula needs x to move little in a step, and over the memory of the noise.
        inertia = task.momentum / (1 - task.momentum) * np.abs(rates.imag / rates.real).max() ** 2
        large = levels * np.abs(rates).max() * (0.5 + lag + inertia) > TOLERANCE
        unsure = final_covariance(slope, sums.long_run, totals, levels * large)
        too_fast = np.trace(unsure) > TOLERANCE * np.trace(covariance) or large[-1]
    doubt = ""
    if too_fast:
        doubt = (
            "The long-run formula needs x to move little in the time that the noise takes to "
            "forget, and these steps are too large for that. Use the simulated spread."
        )
    elif sums.error > TOLERANCE / 2:
        doubt = f"So few draws of the noise give its variance to about {2 * sums.error:.0%} only."
    return Spread(covariance, independent, note=note, doubt=doubt)


def _slower_than_the_noise(rate: float, steps: np.ndarray) -> str:
    """Say so if the steps fall faster than x forgets. For steps c/n that is c·rate ≤ ½."""
    late = steps[len(steps) // 2 :]
    edge = max(1, len(late) // 20)
    fall = np.log(late[:edge].mean() / late[-edge:].mean())
    if 2 * rate * late[edge // 2 : len(late) - edge // 2].sum() > 1.02 * fall:
        return ""
    return (
        f"The step sizes fall too fast for the slope of h ({-rate:.3g}), so runs converge more "
        "slowly than 1/√n, and the first steps set their spread. Steps c/n need an effective c "
        f"above {0.5 / rate:.3g}."
    )


def _stretches(task: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The sum and the typical size of the effective steps, in stretches short at both ends."""
    marks = np.geomspace(1, task.steps, 150).round().astype(int)
    starts = np.unique([0, *marks, *(task.steps - marks)])[:-1]
    sums = np.add.reduceat(task.effective_steps, starts)
    squares = np.add.reduceat((task.gains**2).mean(axis=0), starts) / (1 - task.momentum) ** 2
    return sums, squares / np.maximum(sums, 1e-300)


def _checked(spread: Spread, field: Field, y: np.ndarray, slope: np.ndarray) -> Spread:
    """Test the linear model over the region that it says the runs fill."""
    if spread.covariance is None:
        return spread
    centre = y if spread.shift is None else y + spread.shift
    points = _around(centre, 2 * _axes(spread.covariance))
    if any(not np.allclose(field.projected(point), point, 0, 1e-12) for point in points):
        return Spread(note="The runs reach the boundary of the region that x is kept in.")
    linear = (points - y) @ slope.T
    miss = np.abs(np.array([field(point) - field(y) for point in points]) - linear).max()
    miss = max(miss - 1e-12, 0) / max(np.abs(linear).max(), 1e-300)
    if miss > 5 * TOLERANCE:
        return Spread(note=NOT_SMOOTH)
    task = field.task
    if task.bounds is not None or task.project is not None:
        spread = replace(spread, exact=False)
    if miss > TOLERANCE and not spread.doubt:
        return replace(spread, doubt=f"{NOT_SMOOTH} Use the simulated spread.")
    rate = -np.linalg.eigvals(slope).real.max()
    if task.constant_step and rate * task.times[-1] < 1.5 and not spread.doubt:
        return replace(
            spread, doubt="It is the long-run value, and these runs are too short for it."
        )
    return spread
