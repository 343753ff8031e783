"""Orders of rows: a Markov mimic of their labels, and how long a series stays correlated."""

import numpy as np

from trainmem.stats.autocovariance import autocovariance


def markov_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the rows with the same counts of each label following each other one.

    It is a walk that uses every transition once. Such a walk is uniform if the last exits from the
    labels form a uniform spanning tree (Wilson's algorithm), and the other exits are shuffled.
    """
    _, codes = np.unique(labels, return_inverse=True)
    # Row i is the transition from the label of row i - 1 to its own.
    by_source = 1 + np.argsort(codes[:-1], kind="stable")
    exits = np.split(by_source, np.cumsum(np.bincount(codes[:-1], minlength=codes.max() + 1))[:-1])
    last, rooted = np.zeros(len(exits), int), {codes[-1]}
    # A transition from a label to itself is never its last, and would only slow the walk.
    leaving = [rows[codes[rows] != label] for label, rows in enumerate(exits)]
    for start in range(len(exits)):
        label = start
        while label not in rooted:
            last[label] = leaving[label][rng.integers(len(leaving[label]))]
            label = codes[last[label]]
        while start not in rooted:
            rooted.add(start)
            start = codes[last[start]]
    queues = [
        iter([*rng.permutation(rows[rows != row]), row])
        for rows, row in zip(exits, last, strict=True)
    ]
    walk = [codes[0]]
    for _ in range(len(codes) - 1):
        walk.append(codes[next(queues[walk[-1]])])
    # Any row of the right label may stand at each place, or rows would keep their predecessors.
    shuffled, order = rng.permutation(len(codes)), np.empty(len(codes), int)
    order[np.argsort(walk, kind="stable")] = shuffled[np.argsort(codes[shuffled], kind="stable")]
    return order


def correlation_time(series: np.ndarray, least: float = 1.0) -> float:
    """1 + 2 Σ ρ(k), for a series of vectors; 1 if they are independent.

    The sum stops at the first pair of lags that is not positive (Geyer's rule). A time that is not
    well below the length of the series comes out too short.
    """
    if len(series) < 4:
        return np.nan
    covariances = autocovariance(series - series.mean(axis=0)).sum(axis=1)[: len(series) // 2 * 2]
    if not covariances[0] > 0:
        return np.nan
    pairs = covariances.reshape(-1, 2).sum(axis=1) / covariances[0]
    return max(least, float(2 * pairs[np.logical_and.accumulate(pairs > 0)].sum() - 1))


def buffer_order(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Rows as they leave a shuffle buffer, where each that comes in replaces a random one."""
    size = min(size, count)
    places = np.concatenate([np.arange(size), rng.integers(size, size=count - size)])
    by_place = np.argsort(places, kind="stable")
    is_last = np.diff(places[by_place], append=size) > 0
    replaced = np.empty(count, int)
    replaced[by_place] = np.roll(by_place, 1)
    return np.concatenate([replaced[size:], rng.permutation(by_place[is_last])])
