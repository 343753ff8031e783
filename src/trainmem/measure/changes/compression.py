"""What is left of an optimizer's tensor once it has been stored in less space."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 256  # values that share one scale
_POWER = 4  # of the code, which so has its finest steps near 0, where most values lie


def in_eight_bits(values: Tensor) -> Tensor:
    """In blocks, each scaled by its largest value, after Dettmers et al. (arXiv 2110.02861)."""
    flat = values.flatten().float()
    blocks = functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=torch.finfo(flat.dtype).tiny)
    levels = 127 if flat.min() < 0 else 255
    # Nothing is rounded to 0, since Adam divides by its second moment.
    codes = ((blocks.abs() / scales) ** (1 / _POWER) * levels).round().clamp(min=1)
    restored = blocks.sign() * (codes / levels) ** _POWER * scales
    return restored.flatten()[: len(flat)].view(values.shape).to(values.dtype)


def bytes_in_eight_bits(values: Tensor) -> int:
    return values.numel() + 4 * -(-values.numel() // BLOCK)


def factored(values: Tensor) -> Tensor:
    """From the means of its rows and columns, after Shazeer and Stern (arXiv 1804.04235)."""
    matrix = values.flatten(1).float()
    whole = matrix.mean().clamp(min=torch.finfo(matrix.dtype).tiny)
    product = matrix.mean(1, keepdim=True) / whole * matrix.mean(0, keepdim=True)
    return product.view(values.shape).to(values.dtype)


def bytes_factored(values: Tensor) -> int:
    return sum(values.flatten(1).shape) * values.element_size()
