"""Linear layers in a layout that suits stacked replicas: (W xᵀ + b)ᵀ."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class RowsLast(TorchFunctionMode):
    """With the rows last, each product is wide, and the weights' gradient needs no copy."""

    def __init__(self, scoring: bool = False) -> None:
        super().__init__()
        self._product = _as_a_batch if scoring else torch.mm

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and not kwargs and args[0].ndim == args[1].ndim == 2:
            return _linear(self._product, *args)
        return function(*args, **kwargs)


def _as_a_batch(weight: Tensor, columns: Tensor) -> Tensor:
    """For a probe that all replicas share, many small products are faster than one tall one."""
    return torch.bmm(weight[None], columns.contiguous()[None])[0]


def _linear(times: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = times(weight, x.T)
    if bias is None:
        return product.T
    # A frozen weight is not stacked, so its product may lack a replica axis that the bias has.
    frozen = isinstance(weight, nn.Parameter)
    return (product + bias[:, None] if frozen else product.add_(bias[:, None])).T
