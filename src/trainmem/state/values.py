"""Copying and hashing the nested values that a state is made of."""

import copy
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
SEQUENCES = (list, tuple, deque)
_CONTAINERS = (*SEQUENCES, dict, Mapping)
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
    if isinstance(value, SEQUENCES):
        items = [map_leaves(function, item) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in _USUAL_LEAVES or not isinstance(value, _CONTAINERS):
        yield value
        return
    for item in value if isinstance(value, SEQUENCES) else value.values():
        if type(item) in _USUAL_LEAVES:
            yield item
        else:
            yield from leaves(item)


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def byte_count(value: Any) -> int:
    """The size of the tensors in `value`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(value))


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


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor as it is. Nothing is communicated."""
    return tensor if type(tensor) in _USUAL_LEAVES else getattr(tensor, "_local_tensor", tensor)


def unresolved(value: Any) -> Any:
    """An OmegaConf node as plain containers, since reading `???` or `${...}` in it may raise."""
    if not type(value).__module__.startswith("omegaconf."):
        return value
    library = sys.modules["omegaconf"].OmegaConf
    return library.to_container(value, resolve=False) if library.is_config(value) else value


def inner_tensors(tensor: Any) -> list[Tensor]:
    """What a wrapper subclass, such as an 8-bit optimizer's moment, keeps its data in; or none."""
    if type(tensor) in _USUAL_LEAVES or not hasattr(tensor, "__tensor_flatten__"):
        return []
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return inner if all(each.device == tensor.device for each in inner) else []


def as_bytes(tensor: Tensor) -> Tensor:
    if inner := inner_tensors(local(tensor)):
        return torch.cat([as_bytes(each) for each in inner])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = local(tensor).detach().to_dense().resolve_conj().contiguous()
    # A one-element tensor counts as contiguous with any stride, which `view` refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def memory_of(tensor: Tensor) -> memoryview:
    """Without `Tensor.numpy`, after which the storage cannot be resized, as FSDP must."""
    return np.from_dlpack(tensor.cpu()).data


def fingerprint(value: Any) -> str:
    """A hash of the data in `value` that is the same in every process."""
    digest = hashlib.sha256()
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            digest.update(memory_of(as_bytes(leaf)))
        elif isinstance(leaf, np.ndarray):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
        else:
            digest.update(f"{leaf if isinstance(leaf, SCALARS) else type(leaf)!r};".encode())
    return digest.hexdigest()[:16]
