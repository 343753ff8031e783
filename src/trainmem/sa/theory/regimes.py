"""The long-run distributions that a run's noise may settle into, one for each class."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from trainmem.report.text import counted
from trainmem.sa.noise.source import FiniteModel, LimitLaws, Noise, Point
from trainmem.sa.simulation.iteration import Problem
from trainmem.sa.theory.frozen import Sampled, closed_classes, long_run_shares, reads_x, sampled
from trainmem.streams.analysis import stream
from trainmem.streams.chain import Chain, normalised
from trainmem.streams.result import StreamResult

NO_CLOSED_FORM = (
    "This noise depends on x and has no finite model, so no limit ODE can be computed for it: "
    "only the simulation says where runs end."
)
SAME_LOG = (
    "That estimate comes from the log that the runs replay, so their agreement with it does not "
    "show what new data would do."
)


@dataclass(frozen=True)
class NoiseRegime:
    probability: float
    distribution: Callable[[Point], np.ndarray]  # of the symbols, at a frozen x
    hidden_shares: np.ndarray | None = None  # at x0, for a finite model
    draws: np.ndarray | None = None  # the sampled runs that it was estimated from

    @classmethod
    def constant(
        cls, chance: float, distribution: np.ndarray, hidden: np.ndarray | None = None
    ) -> "NoiseRegime":
        return cls(chance, lambda x: distribution, hidden)


@dataclass(frozen=True)
class Regimes:
    """With a continuum, `members` holds only the pooled distribution, and `continuum` a sample."""

    source: FiniteModel | LimitLaws | Sampled | None
    values: np.ndarray
    members: list[NoiseRegime]
    continuum: np.ndarray | None = None
    estimated: bool = False
    cautions: list[str] = field(default_factory=list)


UNKNOWN = Regimes(None, np.empty(0), [], cautions=[NO_CLOSED_FORM])


def regimes_of(noise: Noise, task: Problem) -> Regimes:
    if noise.model:
        return _exact(noise.model, noise.reads_x, task.x0)
    if reads_x(noise, task.x0, [task.x0 + shift for shift in (-3.1, -0.4, 0.3, 1.0, 2.7)]):
        return UNKNOWN
    if known := noise.limit_laws:
        pooled = [NoiseRegime.constant(1.0, known.laws.mean(axis=0))]
        continuum = known.laws if known.continuum else None
        notes = [noise.note] if noise.note else []
        return Regimes(known, known.values, pooled, continuum, cautions=notes)
    paths = sampled(noise, task.x0, task.seed + 1, task.compile)
    regimes = _estimated(paths, burn_in=noise.extent is None)
    return replace(regimes, cautions=[*regimes.cautions, SAME_LOG]) if noise.extent else regimes


def later_regimes(
    model: FiniteModel, task: Problem, ends: np.ndarray
) -> list[tuple[NoiseRegime, np.ndarray]]:
    """Classes that exist where runs ended but not at x0, each with a point where it does."""
    known = {tuple(closed.members) for closed in Chain(model.matrix(task.x0), ()).classes}
    reached_later = []
    for end in ends:
        later = _exact(model, True, task.point(end)).members
        members = [tuple(np.flatnonzero(np.asarray(regime.hidden_shares))) for regime in later]
        if len(later) > 1 and not known.issuperset(members):
            reached_later += [(replace(regime, probability=0.0), end) for regime in later]
    return reached_later


def _shown(model: FiniteModel, hidden: np.ndarray) -> np.ndarray:
    return np.bincount(model.symbols, hidden, len(model.values))


def _shown_at(model: FiniteModel, hidden: np.ndarray, x: Point) -> np.ndarray:
    """Follow a class to x: whatever it has merged into or split into there."""
    return _shown(model, long_run_shares(model.matrix(x), hidden))


def _exact(model: FiniteModel, moves: bool, x0: Point) -> Regimes:
    regimes = []
    for hidden, chance in closed_classes(model, x0):
        if moves:  # a class out of reach at x0 may come within reach
            regimes.append(NoiseRegime(chance, partial(_shown_at, model, hidden), hidden))
        elif chance > 0:
            regimes.append(NoiseRegime.constant(chance, _shown(model, hidden), hidden))
    return Regimes(model, model.values, regimes)


def _estimated(paths: Sampled, burn_in: bool) -> Regimes:
    runs, steps = paths.symbols.shape
    late = paths.symbols[:, steps // 2 :] if burn_in else paths.symbols
    counts = np.array([np.bincount(run, minlength=len(paths.values)) for run in late])
    rounding = f", with its values rounded to {len(paths.values)} cells" if paths.rounded else ""
    cautions = [
        f"The noise's long-run distribution was estimated from {counted(runs, 'run')} of "
        f"{steps:,} steps{rounding}, so the limits are approximate, and memory longer than that "
        "counts as permanent."
    ]
    groups = [list(range(runs))]
    if runs > 1:
        coarse = late * 4 // len(paths.values) if paths.rounded else late
        analysis = stream(coarse[:, -max(250, 25_000 // runs) :])
        assert isinstance(analysis, StreamResult)
        groups = [[int(name) for name in part.groups] for part in analysis.components]
        if analysis.spread and groups:
            cautions.append("Runs differ within a component too, so each limit is a range.")
    if not groups:
        pooled = [NoiseRegime.constant(1.0, normalised(counts.sum(axis=0)))]
        return Regimes(paths, paths.values, pooled, normalised(counts), True, cautions)
    regimes = [
        replace(
            NoiseRegime.constant(len(group) / runs, normalised(counts[group].sum(axis=0))),
            draws=paths.draws[group, -late.shape[1] :],
        )
        for group in groups
    ]
    return Regimes(paths, paths.values, regimes, None, True, cautions)
