"""Copying, comparing and hashing the nested values that a state is made of."""

import copy
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_SEQUENCES = (list, tuple, deque)
_CONTAINERS = (*_SEQUENCES, dict, Mapping)
# Known by type alone: asking Mapping is slow, and watchers walk values at every step.
_USUAL_LEAVES = frozenset({*SCALARS, Tensor, torch.nn.Parameter})
HOME = "_trainmem_home"  # set on a tensor that is kept off its device; copies go back there


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested containers, of the same types, around `function` of each leaf."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        rebuilt = copy.copy(value)
        for name, item in value.items():
            rebuilt[name] = map_leaves(function, item)
        return rebuilt
    if isinstance(value, _SEQUENCES):
        items = [map_leaves(function, item) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in _USUAL_LEAVES or not isinstance(value, _CONTAINERS):
        yield value
        return
    for item in value if isinstance(value, _SEQUENCES) else value.values():
        if type(item) in _USUAL_LEAVES:
            yield item
        else:
            yield from leaves(item)


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def is_data(value: Any) -> bool:
    """Is this made of numbers, text, arrays and tensors alone?"""
    return all(isinstance(leaf, (Tensor, np.ndarray, *SCALARS)) for leaf in leaves(value))


def copied(value: Any) -> Any:
    """A copy that shares nothing mutable, except code and the live objects it points to."""
    return map_leaves(_copied_leaf, value)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().to(getattr(leaf, HOME, leaf.device), copy=True)
    if isinstance(leaf, (*SCALARS, torch.optim.Optimizer)) or callable(leaf):
        return leaf
    return copy.deepcopy(leaf)


def overwritten(live: Any, value: Any) -> Any:
    """`value`, written into the tensor `live` where it fits, so that views of it stay valid."""
    fits = (
        isinstance(live, Tensor)
        and isinstance(value, Tensor)
        and (live.shape, live.dtype, live.layout) == (value.shape, value.dtype, value.layout)
        and live.layout == torch.strided
        and live.grad_fn is None
        and not live.is_inference()
        and 0 not in live.stride()  # an expanded tensor cannot be written to
    )
    if not fits:
        return copied(value)
    # Through `.data`, so that a graph which the caller still holds stays usable.
    live.data.copy_(value)
    return live


def identical(first: Any, second: Any) -> bool:
    """Equal bit for bit: NaN equals NaN, and another dtype is another value."""
    if first is second:
        return True
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return _identical_tensors(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(identical(first[k], second[k]) for k in first)
    if isinstance(first, _SEQUENCES) and isinstance(second, _SEQUENCES):
        return len(first) == len(second) and all(map(identical, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return fingerprint(first) == fingerprint(second)
    if _compares_by_identity(first) and type(first) is type(second):
        return identical(vars(first), vars(second))
    return bool(first == second or (first != first and second != second))


def _compares_by_identity(value: Any) -> bool:
    plain_object = hasattr(value, "__dict__") and not callable(value)
    return plain_object and type(value).__eq__ is object.__eq__


def _identical_tensors(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(as_bytes(first), as_bytes(second.to(first.device)))


def as_bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().resolve_conj().contiguous()
    # A one-element tensor counts as contiguous with any stride, which `view` refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def fingerprint(value: Any) -> str:
    """A hash of the data in `value` that is the same in every process."""
    digest = hashlib.sha256()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            digest.update(as_bytes(leaf).cpu().numpy().data)
        elif isinstance(leaf, np.ndarray):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        else:
            digest.update(f"{leaf if isinstance(leaf, SCALARS) else type(leaf)!r};".encode())
    return digest.hexdigest()[:16]
