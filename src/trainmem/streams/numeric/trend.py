"""Does a series change its level by more than its own memory explains?"""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from trainmem.stats.long_run import series_error, slow_error

LEAST_VALUES, MOST_VALUES = 50, 100_000
EDGE = 10  # the start and the end are each one tenth of the series


@dataclass(frozen=True)
class Trend:
    """`first` and `last` are the means of the first and last tenth. No `p` means too few values."""

    first: float
    last: float
    p: float | None

    @property
    def found(self) -> bool:
        return self.p is not None and self.p <= 0.05


def trend_of(values: np.ndarray) -> Trend:
    """The best of three tests on ranks: for a slope, for an odd start, and for an odd end.

    A loss that falls early and then levels off looks like long memory to a test of the slope. So
    each end is judged by the memory of the other half, which it cannot inflate.
    """
    edge = max(1, len(values) // EDGE)
    first, last = float(values[:edge].mean()), float(values[-edge:].mean())
    if len(values) < LEAST_VALUES:
        return Trend(first, last, None)
    ranks = stats.rankdata(block_means(values, MOST_VALUES))
    count, edge = len(ranks), len(ranks) // EDGE
    start = np.where(np.arange(count) < edge, 1 / edge, -1 / (count - edge))
    tests = (
        (np.linspace(-1, 1, count), ranks),
        (start, ranks[count // 2 :]),
        (start[::-1], ranks[: count // 2]),
    )
    p = min(_p(weights @ (ranks - ranks.mean()), weights, base) for weights, base in tests)
    return Trend(first, last, min(1.0, len(tests) * p))


def _p(contrast: float, weights: np.ndarray, base: np.ndarray) -> float:
    """The larger p by two measures of the memory that `base` has around its own straight line."""
    time, centred = np.linspace(-1, 1, len(base)), base - base.mean()
    rest = centred - time * (time @ centred) / (time @ time)
    if np.abs(rest).max() <= 1e-9:
        return float(abs(contrast) <= 1e-9)
    slow, waves = slow_error(rest)  # the line took the slowest wave with it
    errors = series_error(rest), (slow * np.sqrt(waves / (waves - 1)), waves - 1)
    size = abs(contrast) / np.sqrt(len(base) * (weights @ weights))
    return max(float(2 * special.stdtr(df, -size / max(error, 1e-300))) for error, df in errors)


def block_means(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` means of consecutive stretches of about equal length."""
    if len(values) <= count:
        return values
    edges = np.linspace(0, len(values), count + 1).astype(int)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def average_run(runs: list[np.ndarray]) -> np.ndarray:
    """The mean of the longer half of the runs, each shrunk to the median length."""
    length = int(np.median([len(run) for run in runs]))
    return np.mean([block_means(run, length) for run in runs if len(run) >= length], axis=0)
