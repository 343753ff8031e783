"""Does an excess loss matter? The audit and `impact` decide in the same way, in the same words."""

from typing import Literal, get_args

import numpy as np

Effect = Literal["harmful", "repeats data", "unclear", "harmless"]  # the most urgent first
EFFECTS: tuple[Effect, ...] = get_args(Effect)
LEAST_MARGIN = 0.01  # of the loss; a default margin is never smaller


def effect_of(low: np.ndarray, high: np.ndarray, margin: float) -> Effect:
    """From bounds on the excess loss at each step. `low` must hold for all steps at once."""
    if (low > margin).any():
        return "harmful"
    return "harmless" if (high <= margin).all() else "unclear"
