"""Where the ODE's prediction, or the mimic's, does not apply to a finite source."""

from collections.abc import Sequence

import numpy as np

from trainmem.errors import InputError
from trainmem.sa.noise.source import FiniteModel, Point
from trainmem.sa.results import point_text
from trainmem.sa.simulation.iteration import Problem
from trainmem.sa.theory.frozen import long_run_shares, mimic_of
from trainmem.sa.theory.ode import LimitSet
from trainmem.sa.theory.regimes import NoiseRegime
from trainmem.streams.chain import Chain, communicating_sets, long_run_variance

GAP_MARGIN = 10.0  # the gap must be this many times the step size


def _matrix_at(model: FiniteModel, task: Problem, y: np.ndarray) -> np.ndarray | None:
    try:
        return model.matrix(task.point(y)) if np.isfinite(y).all() else None
    except InputError:
        return None


def changing_classes(model: FiniteModel, task: Problem, points: np.ndarray) -> str | None:
    """Say so if the classes, or the chances of ending in them, differ at one of the points."""
    first, moved = Chain(model.matrix(task.x0), ()), None
    classes = [closed.members.tolist() for closed in first.classes]
    for y in points:
        if (matrix := _matrix_at(model, task, y)) is None:
            continue
        here = [members.tolist() for members in communicating_sets(matrix, closed=True)]
        if here != classes and (len(here) > 1 or len(classes) > 1):
            other = " other" if len(here) == len(classes) else ""
            return (
                f"The closed classes change as x moves: there are {len(classes)} at x0, and "
                f"{len(here)}{other} at x = {point_text(y)}. The "
                "mean field can jump there, so runs need not follow the ODE from x0."
            )
        if len(classes) > 1 and moved is None:
            change = model.initial @ (Chain(matrix, ()).absorption - first.absorption)
            if np.abs(change).max() > 1e-9:
                moved = "The chance of ending in each class depends on x."
    return moved


def slow_mixing(
    model: FiniteModel, task: Problem, regime: NoiseRegime, path: np.ndarray, moves: bool
) -> list[str]:
    """Compare the true noise's gap with the step size, over the last nine tenths of the run."""
    assert regime.hidden_shares is not None
    late = np.flatnonzero(task.kept >= task.steps / 10)
    for slot in late[:: -max(1, len(late) // 12)] if moves else late[:1]:
        if (matrix := _matrix_at(model, task, path[slot])) is None:
            continue
        members = np.flatnonzero(long_run_shares(matrix, regime.hidden_shares))
        # Averages converge however a periodic chain rotates, so use the distance from 1.
        distances = np.sort(np.abs(1 - np.linalg.eigvals(matrix[np.ix_(members, members)])))
        gap = distances[1] if len(members) > 1 else 1.0
        size = task.effective_steps[min(task.kept[slot], task.steps - 1)]
        if gap < min(GAP_MARGIN * size, 0.5):
            return [
                f"At step {task.kept[slot]:,}, near x = {point_text(path[slot])}, the noise's "
                f"spectral gap ({gap:.2g}) is not large against the step size ({size:.2g}). It "
                "does not average out, so the ODE's prediction does not hold over this many steps."
            ]
    return []


def slow_absorption(model: FiniteModel, task: Problem) -> list[str]:
    matrix = model.matrix(task.x0)
    transient = Chain(matrix, ()).transient
    staying = np.linalg.matrix_power(matrix[np.ix_(transient, transient)], task.steps // 10 + 1)
    left = float((model.initial[transient] @ staying).sum())
    if left < 0.05:
        return []
    return [
        f"After a tenth of the steps, {left:.0%} of runs are still in transient states, so they "
        "may be far from their limit at the end."
    ]


def misleading_mimic(
    model: FiniteModel, task: Problem, regimes: Sequence[NoiseRegime], ends: Sequence[LimitSet]
) -> list[str]:
    """Whether the pooled mimic hides components, or else misjudges the error bar."""
    distributions = np.array(
        [regime.distribution(task.x0) for regime in regimes if regime.probability > 0]
    )
    overlap = (distributions > 0) @ (distributions > 0).T
    if (overlap & (np.abs(distributions[:, None] - distributions).max(axis=2) > 1e-9)).any():
        return [
            f"The noise has {len(distributions)} components that share symbols. Its pooled Markov "
            "mimic blends them, and may predict a limit that no run reaches."
        ]
    if len(model.values) == len(model.symbols):  # the noise is its own mimic
        return []
    for regime, end in zip(regimes, ends, strict=True):
        if end.kind != "point" or regime.hidden_shares is None or not regime.probability:
            continue
        x = task.point(end.points[0])
        drifts = np.array([np.atleast_1d(task.h(x, value)) for value in model.values], dtype=float)
        true_model = FiniteModel(model.matrix, regime.hidden_shares, model.symbols, model.values)
        imitation = mimic_of(true_model, x).noise.model
        assert imitation is not None
        true, claimed = (
            drift_variance(candidate, x, drifts) for candidate in (true_model, imitation)
        )
        if abs(true - claimed) > 0.2 * max(true, claimed) > 1e-12:
            return [
                f"At x = {point_text(x)} the long-run variance of h is {true:.3g}, where the mimic "
                f"says {claimed:.3g}: the mimic keeps the limit, but not the error bar or the "
                "mixing time."
            ]
    return []


def drift_variance(model: FiniteModel, x: Point, drifts: np.ndarray) -> float:
    """lim n·Var of the mean of `drifts[symbol]`, summed over coordinates."""
    matrix = model.matrix(x)
    distribution = long_run_shares(matrix, model.initial)
    members = np.flatnonzero(distribution)
    block, values = matrix[np.ix_(members, members)], drifts[model.symbols[members]]
    return float(long_run_variance(block, distribution[members], values).sum())
