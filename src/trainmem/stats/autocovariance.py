"""How a series goes with its own past."""

import numpy as np
from scipy import fft


def autocovariance(centred: np.ndarray, axis: int = 0) -> np.ndarray:
    """At lags 0, 1, ... along `axis`. Each sum is divided by the series' whole length."""
    length = centred.shape[axis]
    padded = fft.next_fast_len(2 * length - 1, real=True)  # so that no lag wraps around
    power = np.abs(fft.rfft(centred, padded, axis=axis)) ** 2
    sums = fft.irfft(power, padded, axis=axis)
    return np.take(sums, np.arange(length), axis=axis) / length
