"""Does an excess loss matter? The audit and `impact` decide in the same way, in the same words."""

import numpy as np

EFFECTS = ("harmful", "repeats data", "unclear", "harmless")  # the most urgent first
LEAST_MARGIN = 0.01  # of the loss; a default margin is never smaller


def effect_of(low: np.ndarray, high: np.ndarray, margin: float) -> str:
    """From bounds on the excess loss at each step. `low` must hold for all steps at once."""
    if (low > margin).any():
        return "harmful"
    return "harmless" if (high <= margin).all() else "unclear"
