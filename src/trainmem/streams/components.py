"""Group runs by the distribution that they follow, or find that they form no groups."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from trainmem.streams.chain import Chain, normalised
from trainmem.streams.mimic import block_counts, by_history, transition_counts
from trainmem.streams.sequences import Sequences

MOST_COMPONENTS, MOST_RUNS, MOST_ROWS = 12, 2000, 2_000_000
MARGIN = 2.0  # of log evidence that one more component must earn
CONCENTRATIONS = (*np.geomspace(0.5, 5000, 9), np.inf)


@dataclass(frozen=True)
class Component:
    groups: list[str]
    stationary: np.ndarray  # over all states
    settled: bool = True  # False for the runs that have reached no closed class


@dataclass(frozen=True)
class RunGroups:
    """`members` gives each run's group. `spread` says that runs still differ within the groups."""

    members: np.ndarray
    spread: bool


@dataclass(frozen=True)
class _Counts:
    cells: sparse.csr_array  # runs × (history, next state)
    history: np.ndarray
    summing: sparse.csr_array

    def of(self, runs: np.ndarray) -> "_Counts":
        return _Counts(self.cells[runs], self.history, self.summing)

    def log_kernels(self, totals: np.ndarray) -> np.ndarray:
        smoothed = totals + 0.5
        return np.log(smoothed / (smoothed @ self.summing)[:, self.history])

    def totals(self, members: np.ndarray) -> np.ndarray:
        runs = np.arange(len(members))
        return (sparse.csr_array((np.ones(len(runs)), (members, runs))) @ self.cells).toarray()


def group_runs(log: Sequences, order: int, rng: np.random.Generator) -> RunGroups:
    """Fit mixtures of 1, 2, ... kernels, each either exact or with a Dirichlet spread around it.

    One kernel with a spread is a continuum, and beats any way of slicing a Pólya urn into groups.
    """
    if len(log.run_names) == 2:
        return RunGroups(np.arange(2), spread=False)
    history = order if log.actions is None else max(order, 1)
    while history > 1 and log.unit_count ** (history + 1) > 2**20:
        history -= 1
    words = log.word_counts(history)[0]
    cells = block_counts(log, history, words, log.run_of_rows())
    everyone = _Counts(cells, *by_history(words, len(log.labels)))
    shuffled = rng.permutation(cells.shape[0])[:MOST_RUNS]
    affordable = np.cumsum(np.diff(cells.indptr)[shuffled]) <= MOST_ROWS // 10
    counts = everyone.of(shuffled[: max(affordable.sum(), 20)])

    members = np.zeros(counts.cells.shape[0], dtype=np.int64)
    best, (top, spread) = members, _evidence(counts, members)
    for size in range(2, min(MOST_COMPONENTS, len(members)) + 1):
        members = _with_one_more(counts, members, rng)
        evidence, loose = _evidence(counts, members)
        if evidence > top + MARGIN:
            best, top, spread = members, evidence, loose
        elif size > best.max() + 3:
            break
    return RunGroups(_scores(everyone, counts, best).argmax(axis=1), spread)


def _scores(runs: _Counts, fitted: _Counts, members: np.ndarray) -> np.ndarray:
    return runs.cells @ fitted.log_kernels(fitted.totals(members)).T + np.log(np.bincount(members))


def _with_one_more(counts: _Counts, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Found a new group on a run that fits badly, let all runs move, and keep the best try."""
    lengths = np.maximum(counts.cells.sum(axis=1), 1)
    worst = np.argsort(_scores(counts, counts, members).max(axis=1) / lengths)
    tries = []
    for founder in {*worst[:2], *rng.choice(worst, 6)}:
        kernels = counts.log_kernels(
            np.vstack([counts.totals(members), 10 * counts.cells[[founder]].toarray()])
        )
        moved = (counts.cells @ kernels.T).argmax(axis=1)
        for _ in range(20):
            trial = np.unique(moved, return_inverse=True)[1]
            scores = _scores(counts, counts, trial)
            moved = scores.argmax(axis=1)
            if (moved == trial).all():
                break
        tries.append((trial.max(), scores.max(axis=1).sum(), trial))
    return max(tries, key=lambda entry: entry[:2])[2]


def _evidence(counts: _Counts, members: np.ndarray) -> tuple[float, bool]:
    """The log evidence for a grouping, in Schwarz's approximation, and whether it needs spread."""
    sizes = np.bincount(members)
    assignment = gammaln(sizes + 1).sum() + gammaln(len(sizes)) - gammaln(sizes.sum() + len(sizes))
    assignment += gammaln(len(sizes) + 1)  # the groups have no order
    groups = [counts.of(np.flatnonzero(members == index)) for index in range(len(sizes))]
    likelihood, penalty = np.sum([_fits(group) for group in groups], axis=0).T
    fits = likelihood - penalty
    fits[:-1] -= np.where(likelihood[:-1] > likelihood[-1] + MARGIN, MARGIN, np.inf)
    clearly_loose = likelihood[fits.argmax()] > likelihood[-1] + 2 * MARGIN
    return float(assignment + fits.max()), bool(clearly_loose)


def _fits(group: _Counts) -> list[tuple[float, float]]:
    """The log likelihood of one group of runs and its penalty, for each concentration."""
    cells, by_run = group.cells.tocoo(), group.cells @ group.summing
    if not cells.nnz:
        return [(0.0, 0.0)] * len(CONCENTRATIONS)
    visits, cell_visits = by_run.tocoo(), by_run[cells.row, group.history[cells.col]]
    free = np.bincount(group.history) - 1
    fits = []
    for strength in CONCENTRATIONS:
        # Steps of one run are worth less than independent ones, by the design effect.
        worth = cells.data / (1 + (cell_visits - 1) / (strength + 1))
        totals = np.bincount(cells.col, worth, len(group.history))
        effective = totals @ group.summing
        share = totals[cells.col] / effective[group.history[cells.col]]
        if np.isinf(strength):
            fit = cells.data @ np.log(share)
        else:
            fit = (gammaln(cells.data + strength * share) - gammaln(strength * share)).sum()
            fit -= (gammaln(visits.data + strength) - gammaln(strength)).sum()
        fits.append((fit, free @ np.log1p(effective) / 2))
    return fits


def components_of(log: Sequences, members: np.ndarray, pooled: Chain) -> list[Component]:
    """Split each group further by the closed class that its runs reached."""
    log, components = log.without_actions(), []
    last_states = log.states[np.cumsum(log.run_lengths) - 1]
    for index in np.unique(members):
        runs = members == index
        part = log if runs.all() else log.only(np.repeat(runs, log.run_lengths))
        chain = pooled if runs.all() else Chain(normalised(transition_counts(part), np.nan), ())
        reached = np.full(len(log.labels), -1)
        classes = chain.classes if log.endings is None else []
        for number, closed in enumerate(classes):
            reached[closed.members] = 0 if len(classes) == 1 else number
        ends = np.zeros_like(members) if len(classes) == 1 else reached[last_states]
        for end in np.unique(ends[runs]):
            its_runs, distribution = runs & (ends == end), np.zeros(len(pooled.labels))
            if end >= 0:
                distribution[classes[end].members] = classes[end].stationary
            else:  # not absorbed yet, or episodes that end: the share of time in each state
                states = log.states[np.repeat(its_runs, log.run_lengths)]
                distribution = np.bincount(states, minlength=len(distribution)) / len(states)
            components.append((np.flatnonzero(its_runs), distribution, bool(end >= 0)))
    components.sort(key=lambda item: item[0][0])
    return [
        Component([log.run_names[run] for run in runs], distribution, ok)
        for runs, distribution, ok in components
    ]
