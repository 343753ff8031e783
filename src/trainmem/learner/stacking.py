"""Stack the replicas' batches for `vmap`, and rebuild one replica's batch under it."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.learner.batchable import NotBatchable
from trainmem.state.compare import identical
from trainmem.state.distances import float64_device
from trainmem.state.values import map_leaves


class _Slot:
    """Marks where a replica's own tensor goes in a batch."""


def stack(batches: Sequence[Any], device: torch.device) -> tuple[Any, list[Tensor]]:
    """One batch's structure with slots in it, and for each slot the replicas' tensors, stacked."""
    columns, stacked = _columns(batches), []

    def slot(first: Any) -> Any:
        column = next(columns)
        if isinstance(first, Tensor):
            if any(getattr(other, "shape", None) != first.shape for other in column):
                raise NotBatchable("the repeats' batches differ in shape")
            stacked.append(torch.stack(list(column)).to(device))
        elif all(identical(first, other) for other in column):
            return first
        elif all(isinstance(number, Real) for number in column):
            numbers = torch.as_tensor(np.array(column))
            narrow = numbers.is_floating_point() and float64_device(device) != device
            stacked.append((numbers.float() if narrow else numbers).to(device))
        else:
            raise NotBatchable(f"the batches hold {type(first).__name__} values, not tensors")
        return _Slot

    return map_leaves(slot, batches[0]), stacked


def _columns(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For each leaf of the first value, that leaf of all of them."""
    first = values[0]
    if isinstance(first, Tensor) or not isinstance(first, Mapping | list | tuple):
        yield values
        return
    if any(type(value) is not type(first) or len(value) != len(first) for value in values):
        raise NotBatchable("the repeats' batches differ in structure")
    for place in first if isinstance(first, Mapping) else range(len(first)):
        yield from _columns([value[place] for value in values])


def filled(template: Any, replacements: Sequence[Tensor]) -> Any:
    remaining = iter(replacements)
    return map_leaves(lambda leaf: next(remaining).clone() if leaf is _Slot else leaf, template)
