"""Do the runs share one kernel?"""

from dataclasses import dataclass

import numpy as np

from trainmem.streams.resampling import ENOUGH, agreement, monte_carlo_p, redraw_steps
from trainmem.streams.sequences import Sequences

MOST_ROWS = 200_000
LEAST_STEPS = 50


@dataclass(frozen=True)
class SharingTest:
    p: float | None  # None: one run, or too little data
    order: int  # of the kernels compared
    steps: int

    @property
    def differ(self) -> bool:
        return self.p is not None and self.p <= 0.05

    @property
    def clearly_differ(self) -> bool:
        return self.p is not None and self.p <= 0.01


@dataclass(frozen=True)
class _Steps:
    """Transitions in order, each a cell: a context with the state that followed."""

    cells: np.ndarray
    context_of: np.ndarray
    bounds: np.ndarray  # where each run begins, and the end
    simulator: tuple[np.ndarray, ...]

    @property
    def quarters(self) -> np.ndarray:
        cuts = self.bounds[:-1, None] + np.diff(self.bounds)[:, None] * np.arange(4) // 4
        return np.append(cuts, len(self.cells))

    def redrawn(self, rng: np.random.Generator) -> np.ndarray:
        return redraw_steps(*self.simulator, rng)

    def score(self, cells: np.ndarray, bounds: np.ndarray) -> float:
        total, variance = agreement(cells, bounds, self.context_of)
        return total / np.sqrt(variance) if variance else 0.0


def sharing_test(log: Sequences, order: int, rng: np.random.Generator) -> SharingTest:
    """Compare with runs of the same starts and lengths, simulated from the pooled kernel.

    `order` is the memory within a run, which must not pass for a difference between runs.
    """
    order = max(order, 1)
    part = log.at_most(MOST_ROWS)
    rows = np.flatnonzero(part.depth >= order)
    runs = part.run_of_rows()[rows]
    if len(rows) < LEAST_STEPS or (np.bincount(runs) > 1).sum() < 2:
        return SharingTest(None, order, len(rows))
    steps = _steps(part, order, rows, runs)
    p = _p_between_runs(steps, rng)
    # Slow hidden memory makes any two stretches differ, even two of the same run.
    if p <= 0.05 and ((order > 1 and len(steps.bounds) > 3) or _runs_wander(steps, rng)):
        p = max(p, _p_beyond_wandering(steps, rng))
    return SharingTest(p, order, len(rows))


def _steps(log: Sequences, order: int, rows: np.ndarray, runs: np.ndarray) -> _Steps:
    contexts = log.contexts(order).astype(np.int64)
    source, size = contexts[rows - 1], len(log.labels)
    words, cells = np.unique(source * size + log.states[rows], return_inverse=True)
    by_source = np.argsort(source, kind="stable")
    first_step = np.searchsorted(source[by_source], np.arange(contexts.max() + 2))
    opens = np.flatnonzero(log.depth[rows] == order)
    lengths = np.diff(opens, append=len(rows))
    simulator = first_step, cells[by_source], contexts[rows][by_source], source[opens], lengths
    bounds = np.append(np.flatnonzero(np.diff(runs, prepend=-1)), len(rows))
    return _Steps(cells, words // size, bounds, simulator)


def _p_between_runs(steps: _Steps, rng: np.random.Generator) -> float:
    observed = steps.score(steps.cells, steps.bounds)
    most = 999 if len(steps.cells) < 50_000 else 399
    extreme = draws = 0
    while draws < most and extreme < ENOUGH:
        extreme += steps.score(steps.redrawn(rng), steps.bounds) >= observed - 1e-9
        draws += 1
    return monte_carlo_p(int(extreme), draws)


def _runs_wander(steps: _Steps, rng: np.random.Generator) -> bool:
    """Whether the quarters of a run disagree with each other."""
    lengths = np.diff(steps.bounds)
    # One kernel for each run: give every run its own copy of each context.
    run = np.repeat(np.arange(len(lengths)), lengths)
    words, run_cells = np.unique(run * len(steps.context_of) + steps.cells, return_inverse=True)
    owner, cell = np.divmod(words, len(steps.context_of))
    keys = owner * (steps.context_of[-1] + 1) + steps.context_of[cell]
    own_context = np.unique(keys, return_inverse=True)[1]
    observed, *chance = (
        agreement(cells, steps.quarters, own_context)[0]
        for cells in (run_cells, *(_shuffled(run_cells, own_context, rng) for _ in range(19)))
    )
    return bool(observed > np.mean(chance) + 2.5 * np.std(chance) + 1e-9)


def _p_beyond_wandering(steps: _Steps, rng: np.random.Generator) -> float:
    """Compare with runs made of quarters dealt out at random."""
    sizes, firsts = np.diff(steps.quarters), steps.quarters[:-1]
    observed, extreme, rows = steps.score(steps.cells, steps.bounds), 0, np.arange(sizes.sum())
    for _ in range(399):
        dealt = rng.permutation(len(sizes))
        ends = np.cumsum(sizes[dealt])
        cells = steps.cells[rows + np.repeat(firsts[dealt] - ends + sizes[dealt], sizes[dealt])]
        extreme += steps.score(cells, np.append(0, ends[3::4])) >= observed - 1e-9
    return (int(extreme) + 1) / 400


def _shuffled(cells: np.ndarray, context_of: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same cells, in random order among the steps from each context."""
    context, shuffled = context_of[cells], np.empty_like(cells)
    shuffled[np.argsort(context)] = cells[np.argsort(context + rng.random(len(cells)))]
    return shuffled
