"""Do the transition probabilities change over time?"""

from dataclasses import dataclass

import numpy as np

from trainmem.streams.chain import Chain, communicating_sets
from trainmem.streams.columns import label_numbers
from trainmem.streams.mimic import BLOCKS, block_counts, by_history, transition_counts
from trainmem.streams.sequences import DENSE_CELLS, Sequences

DRAWS, LONGER = 999, 5
ONE_WAY_STEPS = 8
LEAST_STEPS, LEAST_BLOCKS, MOST_CELLS = 100, 8, 2000
SHORT_RUN = 400  # steps; ten to a block
MOST_CARRIED = 0.7  # the largest correlation between neighbouring blocks that counts as memory


@dataclass(frozen=True)
class Drift:
    p: float | None  # None: too little data
    shares: np.ndarray  # of each state (columns), in up to eight stretches of time
    across_episodes: bool = False  # time is the order of the episodes, not the step within one


def drift_test(
    log: Sequences, order: int, rng: np.random.Generator, runs_differ: bool = False
) -> Drift:
    """Accumulate the mimic's errors over time, and compare with the blocks in random order.

    `order` is the memory within a run, which must not pass for drift.
    """
    along = _test(log, order, _blocks_by_step(log), rng)
    if along.p is not None and runs_differ and np.ptp(log.run_lengths):
        # Late steps come from the long runs alone, which may differ from the short ones.
        by_share = _test(log, order, _blocks_by_share(log), rng)
        along = Drift(max(along.p, by_share.p or 0), along.shares)
    if not _runs_are_episodes(log):
        return along
    across = _test(log, order, _even_blocks(log.run_lengths)[log.run_of_rows()], rng)
    tested = [test for test in (along, across) if test.p is not None]
    if not tested:
        return along
    best = min(tested, key=lambda test: test.p or 0)
    return Drift(min(1.0, len(tested) * (best.p or 0)), best.shares, best is across)


def _runs_are_episodes(log: Sequences) -> bool:
    """Whether each run ends at most once, and their names give their order."""
    if log.endings is None or len(log.run_names) < max(log.endings.sum(), LEAST_BLOCKS):
        return False
    return label_numbers(log.run_names) is not None


def _even_blocks(sizes: np.ndarray) -> np.ndarray:
    """Assign consecutive groups of rows to blocks of about equal size."""
    return ((np.cumsum(sizes) - sizes) * BLOCKS // sizes.sum()).astype(np.int32)


def _blocks_by_step(log: Sequences) -> np.ndarray:
    """By the step within the run. Its share of the run would foretell an episode's end."""
    if not np.ptp(log.run_lengths):
        return _blocks_by_share(log)  # the same, and quicker
    steps = log.place_in_run()
    return _even_blocks(np.bincount(steps))[steps]


def _blocks_by_share(log: Sequences) -> np.ndarray:
    blocks = log.place_in_run()
    blocks *= BLOCKS
    blocks //= np.repeat(log.run_lengths.astype(np.int32), log.run_lengths)
    return blocks


def _test(log: Sequences, order: int, blocks: np.ndarray, rng: np.random.Generator) -> Drift:
    size = len(log.labels)
    occupancy = np.bincount(blocks // 5 * size + log.states, minlength=8 * size).reshape(8, size)
    occupancy = occupancy[occupancy.any(axis=1)]
    shares = occupancy / occupancy.sum(axis=1, keepdims=True)
    if log.transitions < LEAST_STEPS:
        return Drift(None, shares)
    # A mimic of high order explains a slow drift away, so long runs use the first order, and
    # allow for memory from block to block. In short runs a shared start would then pass for drift.
    long = len(log.run_names) == 1 or np.median(log.run_lengths) >= SHORT_RUN
    history = 1 if long else max(order, 1)
    while history > 1 and log.unit_count ** (history + 1) > DENSE_CELLS:
        history -= 1
    errors = _errors(log, history, blocks if long or order <= 1 else blocks // LONGER)
    if len(errors) < LEAST_BLOCKS:
        return Drift(None, shares)
    return Drift(_trend_p(_without_memory(errors) if long else errors, rng), shares)


def _without_memory(errors: np.ndarray) -> np.ndarray:
    """Subtract what each block carries over from the one before, as far as memory can explain."""
    count = len(errors)
    if not errors.size:
        return errors
    correlation = (errors[1:] * errors[:-1]).sum(axis=0).mean()
    carried = np.clip(correlation + (1 + 3 * correlation) / count, 0, MOST_CARRIED)  # less its bias
    fresh = np.vstack([errors[0] * np.sqrt(1 - carried**2), errors[1:] - carried * errors[:-1]])
    fresh -= fresh.mean(axis=0)
    return fresh / np.linalg.norm(fresh, axis=0)


def _trend_p(errors: np.ndarray, rng: np.random.Generator) -> float:
    count = len(errors)
    orders = np.vstack([np.arange(count), np.argsort(rng.random((DRAWS, count)), axis=1)])
    totals, squares = np.zeros((2, len(orders), errors.shape[1]))
    for blocks in orders.T:
        totals += errors[blocks]
        squares += totals**2
    # Squared once more, so that drift in a few transitions is not lost among the steady ones.
    wander = (squares**2).sum(axis=1)
    return float(np.mean(wander >= wander[0] - 1e-9))


def transient_share(log: Sequences, chain: Chain) -> float:
    """The share of rows in transient states. It is 0 if small, or if episodes are known to end."""
    share = float(np.isin(log.states, chain.transient).mean())
    return share if share > 0.1 and log.endings is None else 0.0


def leaves_for_good(log: Sequences, chain: Chain) -> bool:
    """Whether the log leaves its transient states too clearly for a sticky chain's long stay.

    That takes many one-way steps, or many moves between states both before and after leaving.
    """
    if not transient_share(log, chain):
        return False
    part = np.zeros(len(chain.matrix), dtype=np.int64)
    sets = [
        members
        for closed in (False, True)
        for members in communicating_sets(chain.resolved, closed)
    ]
    for number, members in enumerate(sets):
        part[members] = number
    moves = transition_counts(log.without_actions())
    np.fill_diagonal(moves, 0)
    moves[:, chain.unresolved] = 0
    one_way, early = moves[part[:, None] != part].sum(), moves[chain.transient].sum()
    return bool(one_way >= ONE_WAY_STEPS or min(early, moves.sum() - early) >= 2 * ONE_WAY_STEPS)


def _errors(log: Sequences, order: int, blocks: np.ndarray) -> np.ndarray:
    """Observed less expected counts in each block, for common transitions and for each state."""
    size = len(log.labels)
    words, totals = log.word_counts(order)
    if not len(words):
        return np.empty((0, 0))
    counts = block_counts(log, order, words, blocks)
    history, summing = by_history(words, size)
    visits = (counts @ summing).toarray()
    share = totals / visits.sum(axis=0)[history]
    common = np.argsort(-totals, kind="stable")[:MOST_CELLS]
    common = common[totals[common] >= 5]
    rows = []
    for block in np.flatnonzero(visits.any(axis=1)):
        error = counts[[block]].toarray()[0] - visits[block, history] * share
        rows.append(np.concatenate([error[common], np.bincount(words % size, error, size)]))
    errors = np.array(rows)
    spread = np.linalg.norm(errors, axis=0)
    return errors[:, spread > 1e-6] / spread[spread > 1e-6]
