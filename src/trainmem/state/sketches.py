"""A few numbers that stand for a large tensor in norms and inner products."""

import numpy as np
import torch
from torch import Tensor

from trainmem.state.distances import widened


def sketch(flat: Tensor, width: int, seed: int = 0) -> np.ndarray:
    """Sum its rows of this width with fixed random signs, which keeps inner products on average.

    Choose a prime width, so that no layer's rows line up with these.
    """
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % width)).view(-1, width)
    signs = torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], len(rows)))
    return widened(signs.to(rows) @ rows).cpu().numpy()
