"""The regimes of a series of vectors: stretches with a mean of their own, and which ones recur."""

import math
from typing import NamedTuple

import numpy as np

from trainmem.stats.orders import correlation_time

MOST_BLOCKS = 2000
MOST_STRETCHES = 50  # what changes more often is memory within a regime
SHORTEST = 5  # steps of a stretch
_RISK = 0.05
_CAPPED = 0.9  # the quantile of lengths at which vectors are cut off, so no outlier is a regime


class Stretch(NamedTuple):
    start: int
    stop: int
    regime: int  # numbered in the order in which they first come


class PooledSeries:
    """Sums over blocks of consecutive steps, so that a longer series takes no more memory."""

    def __init__(self, length: int, width: int) -> None:
        count = min(length, MOST_BLOCKS)
        self.edges = np.arange(count + 1) * length // count
        self.sums = np.zeros((count, width))
        self.squares = np.zeros(count)
        self.counts = np.zeros(count, dtype=int)

    def add(self, step: int, vector: np.ndarray) -> None:
        """One that is not finite is left out."""
        if np.isfinite(vector).all():
            block = np.searchsorted(self.edges, step, side="right") - 1
            self.sums[block] += vector
            self.squares[block] += vector @ vector
            self.counts[block] += 1

    def _blocks(self, stretches: list[Stretch]) -> np.ndarray:
        """The regime of each block."""
        return regime_of_steps(stretches)[self.edges[:-1]]

    def means(self, stretches: list[Stretch]) -> np.ndarray:
        """Of each regime."""
        regimes = self._blocks(stretches)
        members = np.arange(regimes.max() + 1)[:, None] == regimes
        return members @ self.sums / np.maximum(members @ self.counts, 1)[:, None]

    def memory(self, stretches: list[Stretch]) -> tuple[float, float]:
        """About the regimes' means: one step's variance, and the correlation time in steps.

        That time is below 1 where steps take turns, and so cancel.
        """
        means, steps = self.means(stretches)[self._blocks(stretches)], max(1, self.counts.sum())
        residuals = self.sums - self.counts[:, None] * means
        variance = (self.squares.sum() - np.sum(self.sums * means)) / steps
        if not variance > 1e-12 * self.squares.sum() / steps:
            return 0.0, math.nan
        long_run = correlation_time(residuals, least=0.0) * np.sum(residuals**2) / steps
        return float(variance), float(long_run / variance)


def regime_of_steps(stretches: list[Stretch]) -> np.ndarray:
    starts, stops, regimes = np.array(stretches).T
    return np.repeat(regimes, stops - starts)


def shortest_stretch(length: int) -> int:
    return max(SHORTEST, length // MOST_STRETCHES)


def find_regimes(series: PooledSeries) -> list[Stretch]:
    """Cut wherever that explains more than the noise could, and join stretches that are alike.

    The noise is what the cuts leave, with its memory. So begin with too many cuts, and raise their
    price until it fits what is left. A chain that mixes quickly loses all of its cuts that way.
    """
    values = _capped(series)
    shortest = shortest_stretch(len(values))
    if len(values) < 2 * shortest or not values.any():
        return [Stretch(0, int(series.edges[-1]), 0)]
    gains = _gains(values)
    price, cuts = 0.0, _best_cuts(gains, shortest, 0.0)
    while len(cuts) > 2:
        needed = _price_of_a_cut(values, cuts, shortest)
        if needed <= price:
            break
        price = needed
        cuts = _best_cuts(gains, shortest, price)
    regimes = _joined(values, cuts, price)
    changes = np.flatnonzero(np.diff(regimes, prepend=-1))
    edges = series.edges[[*cuts[changes], cuts[-1]]].tolist()
    return list(map(Stretch, edges, edges[1:], regimes[changes].tolist()))


def _capped(series: PooledSeries) -> np.ndarray:
    seen = series.counts > 0
    values = np.zeros_like(series.sums)
    if seen.any():
        means = series.sums[seen] / series.counts[seen, None]
        values[seen] = means - np.median(means, axis=0)
    lengths = np.linalg.norm(values, axis=1, keepdims=True)
    values *= np.minimum(1, np.quantile(lengths, _CAPPED) / np.maximum(lengths, 1e-300))
    return values - values.mean(axis=0)


def _running_sums(values: np.ndarray) -> np.ndarray:
    return np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])


def _gains(values: np.ndarray) -> np.ndarray:
    """At [stop, start], the sum of squares that a mean for that stretch explains."""
    sums = _running_sums(values)
    gains = sums @ sums.T
    squares = gains.diagonal().copy()
    for stop in range(1, len(sums)):
        of_stretches = squares[stop] + squares[:stop] - 2 * gains[stop, :stop]
        gains[stop, :stop] = of_stretches / np.arange(stop, 0, -1)
    return gains


def _best_cuts(gains: np.ndarray, shortest: int, price: float) -> np.ndarray:
    """The edges of the stretches that explain most beyond their price, with both ends."""
    best, previous = np.full(len(gains), -math.inf), np.zeros(len(gains), dtype=int)
    best[0] = 0
    for stop in range(shortest, len(gains)):
        totals = (best + gains[stop])[: stop - shortest + 1]
        previous[stop] = totals.argmax()
        best[stop] = totals.max() - price
    cuts = [len(gains) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return np.array(cuts[::-1])


def _price_of_a_cut(values: np.ndarray, cuts: np.ndarray, shortest: int) -> float:
    """What noise alone explains at the best of all places, but for a small risk.

    At one place that is a sum of χ² terms, weighted by the eigenvalues of the noise's long-run
    covariance. Its tail has the bound of Laurent and Massart.
    """
    lengths = np.diff(cuts)
    means = np.add.reduceat(values, cuts[:-1]) / lengths[:, None]
    sums = _running_sums(values - np.repeat(means, lengths, axis=0))
    window = max(2, shortest // 2)
    moving = sums[window:] - sums[:-window]
    # Each fitted mean takes about one window's worth of the noise with it.
    weights = np.linalg.eigvalsh(moving.T @ moving) / window / (len(values) - window * len(lengths))
    tail = math.log(len(values) / _RISK)
    noise = weights.sum() + 2 * math.sqrt(tail * np.sum(weights**2)) + 2 * tail * weights.max()
    return max(float(noise), 1e-9 * float(np.sum(values**2)))  # a series may have no noise at all


def _joined(values: np.ndarray, cuts: np.ndarray, price: float) -> np.ndarray:
    """Each stretch's regime. The closest two are joined while that loses less than the price."""
    sums, sizes = np.add.reduceat(values, cuts[:-1]), np.diff(cuts)
    regimes = np.arange(len(sizes))
    while regimes.max():
        members = np.arange(regimes.max() + 1)[:, None] == regimes
        counts = members @ sizes
        means = members @ sums / counts[:, None]
        distances = np.square(means[:, None] - means).sum(axis=2)
        losses = distances / np.add.outer(1 / counts, 1 / counts)
        losses[np.tril_indices(len(losses))] = math.inf
        if losses.min() > price:
            break
        earlier, later = np.unravel_index(losses.argmin(), losses.shape)
        regimes[regimes == later] = earlier
        regimes[regimes > later] -= 1
    return regimes
