"""Copying and hashing the nested values that a state is made of."""

import copy
import copyreg
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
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
    # Listed in one call, since another thread may be changing it.
    for item in list(value if isinstance(value, SEQUENCES) else value.values()):
        if type(item) in _USUAL_LEAVES:
            yield item
        else:
            yield from leaves(item)


def fields_of(item: Any) -> dict[str, Any]:
    """What its `__dict__` and its `__slots__` hold, whatever its own `__getstate__` says."""
    fields = {}
    with suppress(AttributeError):
        fields.update(object.__getattribute__(item, "__dict__"))
    for name in copyreg._slotnames(type(item)):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            fields[name] = getattr(item, name)
    return fields


def swapped(value: Any, replacements: Mapping[int, Tensor]) -> Any:
    """With other tensors in the place of those whose ids are given."""
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), value)


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def byte_count(value: Any) -> int:
    """The size of the tensors in `value`."""
    return sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in tensors(value))


def is_data(value: Any) -> bool:
    """Is this made of numbers, text, arrays and tensors alone?"""
    return all(isinstance(leaf, (Tensor, np.ndarray, *SCALARS)) for leaf in leaves(value))


def copied(value: Any) -> Any:
    """A copy that shares nothing mutable, except code and the live objects it points to."""
    return map_leaves(_copied_leaf, value)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if not has_data(leaf):
            return meta_like(leaf)
        return leaf.detach().to(getattr(leaf, HOME, leaf.device), copy=True)
    if isinstance(leaf, (*SCALARS, torch.optim.Optimizer)) or callable(leaf):
        return leaf
    return copy.deepcopy(leaf)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor or ShardedTensor, and any other tensor as it is.

    Nothing is communicated. Several shards on one rank are joined in a flat copy.
    """
    if type(tensor) in _USUAL_LEAVES:
        return tensor
    shards = local_shards(tensor)
    if len(shards) == 1:
        return shards[0]
    if shards and all(map(has_data, shards)):
        return torch.cat([shard.reshape(-1).to(shards[0].device) for shard in shards])
    size = sum(shard.numel() for shard in shards)
    return torch.empty(size, dtype=tensor.dtype, device="meta" if shards else "cpu")


def local_shards(tensor: Tensor) -> list[Tensor]:
    """The live parts of a tensor on this rank. Only a ShardedTensor may have none, or several."""
    if (shards := getattr(tensor, "_local_shards", None)) is not None:
        return [shard.tensor for shard in shards]
    return [getattr(tensor, "_local_tensor", tensor)]


def has_data(tensor: Tensor) -> bool:
    """False on the meta device, and if the storage is too small, as after FSDP has freed it.

    Torch does not check the size of a storage, so reading such a tensor can crash the process.
    """
    if type(tensor) not in _USUAL_LEAVES:
        if torch.nn.parameter.is_lazy(tensor):
            return False
        shards = local_shards(tensor)
        if not shards or shards[0] is not tensor:
            return all(map(has_data, shards))
        if hasattr(tensor, "__tensor_flatten__"):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            return all(map(has_data, tensors(inner)))
    if tensor.is_meta:
        return False
    if tensor.layout is not torch.strided:
        return all(map(has_data, _sparse_parts(tensor)))
    try:
        stored_bytes = tensor.untyped_storage().nbytes()
    except NotImplementedError:  # inside `vmap`, a tensor shows no storage
        return True
    except RuntimeError:  # an output of a CUDA graph, which a later replay has overwritten
        return False
    if stored_bytes >= _elements_spanned(tensor) * tensor.element_size():
        return True
    # Quantized types of under 8 bits report a byte for each element.
    return stored_bytes > 0 and tensor.is_quantized


def _elements_spanned(tensor: Tensor) -> int:
    """From the start of the storage to the tensor's last element."""
    count = tensor.numel()
    if count == 0 or tensor.is_nested:
        return count
    offset = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return offset + count
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return offset + sum((size - 1) * stride for size, stride in steps) + 1


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def meta_like(tensor: Tensor) -> Tensor:
    """What stands for a tensor without data: the shape and dtype of this rank's part."""
    if tensor.device.type == "meta":  # a ShardedTensor may not answer `is_meta`
        return tensor.detach().clone()
    return torch.empty(local(tensor).shape, dtype=tensor.dtype, device="meta")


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
    return inner if all(part.device == tensor.device for part in inner) else []


def as_bytes(tensor: Tensor) -> Tensor:
    """Empty for a tensor without data."""
    tensor = local(tensor)
    if not has_data(tensor):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if inner := inner_tensors(tensor):
        return torch.cat([as_bytes(part) for part in inner])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = tensor.detach().to_dense().resolve_conj().contiguous()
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
