"""A few numbers that stand for a large tensor in norms and inner products."""

from collections.abc import Iterable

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


def count_sketch(pieces: Iterable[Tensor], width: int) -> Tensor:
    """Add up the columns of the pieces with fixed random signs and places, row by row.

    That keeps squared distances up to about √(2 / width) of themselves.
    """
    rng = np.random.default_rng(0)
    total = None
    for piece in pieces:
        if total is None:
            total = piece.new_zeros(len(piece), width)
        code = torch.from_numpy(rng.integers(2 * width, size=piece.shape[1]))
        total.index_add_(1, code // 2, piece * (2 * (code % 2) - 1))
    assert total is not None
    return total
