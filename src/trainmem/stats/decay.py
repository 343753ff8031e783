"""How fast a curve falls."""

import math

import numpy as np


def half_life(influence: np.ndarray) -> float:
    """The first lag at which the curve is down to half its start, interpolating its logarithm.

    Infinite if it never gets there, and NaN if it does not start above zero.
    """
    if not influence[0] > 0:
        return math.nan
    half = influence[0] / 2
    below = np.flatnonzero(influence <= half)
    if not len(below):
        return math.inf
    lag = int(below[0])
    before, after = influence[lag - 1], influence[lag]
    if after == 0:  # no logarithm, and all that is known is that it is gone by this lag
        return float(lag)
    return lag - 1 + math.log(before / half) / math.log(before / after)
