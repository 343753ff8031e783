"""The error of a mean of dependent values."""

import numpy as np
from scipy import special

from trainmem.stats.autocovariance import autocovariance

MOST_BATCHES = 2000
SLOW_WAVES = 6
LEAST_DF = 3
SLOW_SHARE = 20  # `slow_error` holds for correlation times up to one twentieth of the series


def series_error(values: np.ndarray) -> tuple[float, float]:
    """The standard error of the mean of one stationary series, and its degrees of freedom.

    An autoregression, with its order chosen by AIC, gives the spectrum at zero. It is fitted to
    batch means of a long series, so that faint memory over many steps still shows.
    """
    size = -(-len(values) // MOST_BATCHES)
    count = len(values) // size
    means = values[: count * size].reshape(count, size).mean(axis=1)
    means = means - means.mean()
    most = min(int(10 * np.log10(count)), count // 5)
    covariances = autocovariance(means)[: most + 1]
    if covariances[0] < 1e-300:
        return 0.0, count - 1.0
    weights, residual = np.empty(0), covariances[0]
    fits = [(count * np.log(residual), weights, residual)]
    for lag in range(1, most + 1):  # Levinson's recursion
        partial = (covariances[lag] - weights @ covariances[lag - 1 : 0 : -1]) / residual
        weights = np.append(weights - partial * weights[::-1], partial)
        residual *= 1 - partial**2
        fits.append((count * np.log(residual) + 2 * lag, weights, residual))
    _, weights, residual = min(fits, key=lambda fit: fit[0])
    order = len(weights)
    spectrum = residual * count / max(count - order - 1, 1) / (1 - weights.sum()) ** 2
    independent = min(count, count * covariances[0] / spectrum)
    return float(np.sqrt(spectrum * size / len(values))), max(1.0, independent / (order + 2))


def slow_error(values: np.ndarray) -> tuple[float, float]:
    """The same from the slowest cosine waves alone. It is noisy, but sees far longer memory.

    Each wave's coefficient has about the variance of the mean, and none depends on the mean.
    """
    edges = np.unique(np.linspace(0, len(values), MOST_BATCHES + 1).astype(int))
    sums = np.add.reduceat(values, edges[:-1], dtype=float)
    sums -= sums.sum() * np.diff(edges) / len(values)
    middles = (edges[:-1] + edges[1:]) / (2 * len(values))
    waves = np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, SLOW_WAVES + 1), middles))
    return float(np.sqrt(np.mean((waves @ sums) ** 2)) / len(values)), float(SLOW_WAVES)


def half_width(error: float, df: float) -> float:
    """Of a 95% interval."""
    return float(special.stdtrit(df, 0.975) * error)


def mean_error(values: np.ndarray) -> tuple[float, float, float]:
    """A standard error, its degrees of freedom, and the half-width of the 95% interval.

    Memory too faint to detect can still double the error, so the interval is the wider of the two
    estimates. The noisy one is reported as the error only where it is clearly the larger. The
    half-width is NaN if the series is too short for its memory.
    """
    quick, slow = series_error(values), slow_error(values)
    half = max(half_width(*quick), half_width(*slow)) if quick[1] >= LEAST_DF else np.nan
    clearly = slow[0] ** 2 > quick[0] ** 2 * special.fdtri(slow[1], quick[1], 0.998)
    return *(slow if clearly else quick), half


def cluster_error(sums: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """The same for the pooled mean of independent clusters, by leaving each out in turn."""
    total, count = sizes.sum(), len(sizes)
    without = (sums.sum() - sums) / (total - sizes)
    error = np.sqrt((count - 1) * without.var())
    return float(error), max(1.0, total**2 / (sizes.astype(float) ** 2).sum() - 1)
