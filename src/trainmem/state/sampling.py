"""Evenly spread samples of large values, for when reading all of them would cost too much."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainmem.state.values import has_data, inner_tensors, local

ItemT = TypeVar("ItemT")
ELEMENTS = 4096  # of one tensor or array
_WHOLE_ITEMS = 256  # a container with more is sampled
_SAMPLED_ITEMS = 32
_SCANNED_ITEMS = 4096  # of a container that has no index
_MOST_ITEMS = 4096  # in all the containers of one value
_CHARACTERS = 256


def spread(items: Sequence[ItemT], count: int) -> Sequence[ItemT]:
    """At most this many of them."""
    return items[:: 1 + len(items) // count]


def sample(tensor: Tensor, elements: int = ELEMENTS) -> Tensor:
    """Between this many of its elements and twice as many, on its device. A small one is whole."""
    tensor = local(tensor)
    if tensor.layout is not torch.strided or not has_data(tensor):
        return tensor
    size = tensor.numel()
    if size < 2 * elements:
        return tensor
    stride = (size // elements) | 1  # odd, so that it does not stay in one column
    if tensor.is_contiguous() or inner_tensors(tensor):
        return tensor.reshape(-1)[::stride]
    # To flatten it would copy all of it.
    places = torch.arange(0, size, stride, device=tensor.device)
    return tensor[torch.unravel_index(places, tensor.shape)]


def thinned(value: Any) -> Any:
    """A value of bounded size that stands for this one. It runs none of the user's code."""
    return _Thinner().thin(value)


class _Thinner:
    def __init__(self) -> None:
        self._items_left = _MOST_ITEMS

    def thin(self, value: Any) -> Any:
        kind = type(value)
        if kind in (int, float, bool) or value is None:
            return value
        if kind in (str, bytes):
            return value[:_CHARACTERS]
        if issubclass(kind, Tensor):
            return _sample_of_any_tensor(value)
        if kind is np.ndarray and value.size > ELEMENTS:
            return value.flat[:: 1 + value.size // ELEMENTS]
        if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
            pairs = self._some(dict.items(value), len(value))
            entries = {key: self.thin(item) for key, item in pairs}
            return entries if len(entries) == len(value) else [len(value), entries]
        if kind in (list, tuple, deque):
            items = [self.thin(item) for item in self._some(value, len(value))]
            return items if len(items) == len(value) else [len(value), items]
        if kind in (set, frozenset) and len(value) > _WHOLE_ITEMS:
            return [len(value)]  # its order, and so any sample, differs between processes
        return value

    def _some(self, items: Iterable[Any], count: int) -> Sequence[Any]:
        if self._items_left <= 0:
            return []
        if not isinstance(items, list | tuple):
            # With `chain`, one call starts and ends the iteration, so no other thread cuts in.
            items = list(islice(chain(items), _SCANNED_ITEMS))
        chosen = items[:] if count <= _WHOLE_ITEMS else spread(items, _SAMPLED_ITEMS)
        self._items_left -= len(chosen)
        return chosen


def _sample_of_any_tensor(tensor: Tensor) -> Any:
    """A quantized tensor may not support a view, so what it stores is sampled."""
    shard = local(tensor)
    if shard.is_nested or not has_data(shard):
        return shard
    if inner := inner_tensors(shard):
        return [_sample_of_any_tensor(part) for part in inner]
    return sample(shard.int_repr() if shard.is_quantized else shard.detach())
