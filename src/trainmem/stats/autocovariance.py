"""How a series goes with its own past."""

import numpy as np
from scipy import signal


def autocovariance(centred: np.ndarray, axis: int = 0) -> np.ndarray:
    """At lags 0, 1, ... along `axis`. Each sum is divided by the series' whole length."""
    length = centred.shape[axis]
    sums = signal.fftconvolve(centred, np.flip(centred, axis), axes=axis)
    return np.take(sums, np.arange(length - 1, 2 * length - 1), axis=axis) / length
