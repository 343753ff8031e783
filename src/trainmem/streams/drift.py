"""Does the law of the next state change along the runs?"""

from dataclasses import dataclass

import numpy as np

from trainmem.streams.mimic import block_counts, by_history, time_blocks
from trainmem.streams.sequences import DENSE_CELLS, Sequences

DRAWS, LONGER = 999, 5
LEAST_STEPS, LEAST_BLOCKS, MOST_CELLS = 100, 8, 2000


@dataclass(frozen=True)
class Drift:
    p: float | None  # None: too little data
    shares: np.ndarray  # of each state (columns), in up to eight stretches of the runs


def drift_test(log: Sequences, order: int, rng: np.random.Generator) -> Drift:
    """Accumulate the mimic's errors over time, and compare with the blocks in random order.

    Memory must not pass for drift. So the mimic has the stream's own `order`, and if that is
    above one the blocks are longer, to hold whatever memory is left.
    """
    blocks, size = time_blocks(log), len(log.labels)
    occupancy = np.bincount(blocks // 5 * size + log.states, minlength=8 * size).reshape(8, size)
    occupancy = occupancy[occupancy.any(axis=1)]
    shares = occupancy / occupancy.sum(axis=1, keepdims=True)
    if log.transitions < LEAST_STEPS:
        return Drift(None, shares)
    history = max(order, 1)
    while history > 1 and log.unit_count ** (history + 1) > DENSE_CELLS:
        history -= 1
    errors = _errors(log, history, blocks if order <= 1 else blocks // LONGER)
    count = len(errors)
    if count < LEAST_BLOCKS:
        return Drift(None, shares)
    places = np.vstack([np.arange(count), np.argsort(rng.random((DRAWS, count)), axis=1)])
    # The summed squares of the running totals: two blocks meet in every total after the later one.
    remaining = (count - places).astype(np.int8)
    shared = np.minimum(remaining[:, :, None], remaining[:, None, :])
    wander = np.einsum("dij,ij->d", shared, errors @ errors.T)
    return Drift(float(np.mean(wander >= wander[0] - 1e-9)), shares)


def _errors(log: Sequences, order: int, blocks: np.ndarray) -> np.ndarray:
    """Observed less expected counts in each block, for common transitions and for each state."""
    size = len(log.labels)
    words, totals = log.word_counts(order)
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
