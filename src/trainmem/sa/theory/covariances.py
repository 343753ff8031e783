"""How the noise in h at one point is correlated over time."""

from dataclasses import dataclass

import numpy as np

from trainmem.sa.theory.frozen import correlation_length
from trainmem.sa.theory.moments import semidefinite


@dataclass(frozen=True)
class Covariances:
    """Sums over the lags k of the autocovariance γ(k)."""

    at_once: np.ndarray  # γ(0): all that independent noise would have
    long_run: np.ndarray  # Σ γ(k)
    lagged: float  # |trace of Σ |k|·γ(k)|; over the long-run variance, it is the time scale
    error: float = 0.0  # the relative standard error of an estimate

    def plus(self, independent: np.ndarray) -> "Covariances":
        sums = self.at_once + independent, self.long_run + independent
        return Covariances(*sums, self.lagged, self.error)


def of_chain(matrix: np.ndarray, shares: np.ndarray, drifts: np.ndarray) -> Covariances:
    """Exactly, for `drifts[state]` along an irreducible chain."""
    centred, flow = drifts - shares @ drifts, np.eye(len(matrix)) - matrix + shares
    weighted = (shares[:, None] * centred).T
    summed = np.linalg.lstsq(flow, centred)[0]
    at_once, ahead = weighted @ centred, weighted @ summed
    lagged = 2 * np.trace(weighted @ matrix @ np.linalg.lstsq(flow, summed)[0])
    return Covariances(at_once, semidefinite(ahead + ahead.T - at_once), abs(float(lagged)))


def of_paths(drifts: np.ndarray) -> Covariances | None:
    """Estimated from `drifts[run, step]`. None if their correlations outlast the runs."""
    runs, steps, width = drifts.shape
    lags = correlation_length(drifts, 0.02) if steps >= 8 else None
    if lags is None or lags > steps / 4:
        return None
    centred = drifts - drifts.mean(axis=(0, 1))
    at_once, *later = (
        centred[:, lag:].reshape(-1, width).T
        @ centred[:, : steps - lag].reshape(-1, width)
        / (runs * (steps - lag))
        for lag in range(lags + 1)
    )
    ahead = np.sum(later, axis=0)
    lagged = 2 * sum(lag * np.trace(covariance) for lag, covariance in enumerate(later, start=1))
    error = np.sqrt(2 * (2 * lags + 1) / (runs * steps))
    return Covariances(at_once, semidefinite(at_once + ahead + ahead.T), abs(lagged), error)
