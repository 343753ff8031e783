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
    if p <= 0.05:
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


def _p_beyond_wandering(steps: _Steps, rng: np.random.Generator) -> float:
    """Guard against slow hidden memory, which makes any two stretches differ, even of one run.

    If the quarters of a run disagree with each other, the runs must differ by more than quarters
    dealt out to runs at random do. Otherwise there is nothing to guard against, and this is 0.
    """
    lengths = np.diff(steps.bounds)
    cuts = np.append(
        steps.bounds[:-1, None] + lengths[:, None] * np.arange(4) // 4, len(steps.cells)
    )
    # One kernel for each run: give every run its own copy of each context.
    run = np.repeat(np.arange(len(lengths)), lengths)
    words, own = np.unique(run * len(steps.context_of) + steps.cells, return_inverse=True)
    owner, cell = np.divmod(words, len(steps.context_of))
    keys = owner * (steps.context_of[-1] + 1) + steps.context_of[cell]
    own_context = np.unique(keys, return_inverse=True)[1]
    within = [
        agreement(cells, cuts, own_context)[0]
        for cells in (own, *(_shuffled(own, own_context, rng) for _ in range(19)))
    ]
    if within[0] <= np.mean(within[1:]) + 3 * np.std(within[1:]) + 1e-9:
        return 0.0
    quarters, sizes = np.split(steps.cells, cuts[1:-1]), np.diff(cuts)
    observed, extreme = steps.score(steps.cells, steps.bounds), 0
    for _ in range(399):
        dealt = rng.permutation(len(quarters))
        bounds = np.append(0, np.cumsum(sizes[dealt])[3::4])
        extreme += steps.score(np.concatenate([quarters[i] for i in dealt]), bounds) >= observed
    return (int(extreme) + 1) / 400


def _shuffled(cells: np.ndarray, context_of: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same cells, in random order among the steps from each context."""
    context, shuffled = context_of[cells], np.empty_like(cells)
    shuffled[np.argsort(context)] = cells[np.argsort(context + rng.random(len(cells)))]
    return shuffled
