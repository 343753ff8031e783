"""Restore values into the live tensors, which keep their device, strides and addresses.

A captured CUDA graph, a fused kernel or a view holds on to a tensor's memory, not to its name.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainmem.state.compare import identical
from trainmem.state.values import copied, has_data, inner_tensors, local, local_shards, map_leaves


def write_into(live: Tensor, value: Tensor) -> None:
    """Nothing is written if either of them has no data."""
    if not (has_data(live) and has_data(value)):
        return
    shards = local_shards(live)
    if len(shards) > 1:
        pieces = local(value).split([shard.numel() for shard in shards])
        for shard, piece in zip(shards, pieces, strict=True):
            write_into(shard, piece.view(shard.shape))
        return
    live, value = local(live), local(value)
    if type(live) is type(value) and (inner := inner_tensors(live)):
        for pair in zip(inner, inner_tensors(value), strict=True):
            write_into(*pair)
    else:
        # Through `.data`, so that a graph which the caller still holds stays usable.
        live.data.copy_(value)


def _fits(live: Any, value: Any) -> bool:
    if not (isinstance(live, Tensor) and isinstance(value, Tensor)) or live.grad_fn is not None:
        return False
    live, value = local(live), local(value)
    return (
        (live.shape, live.dtype) == (value.shape, value.dtype)
        and live.layout is value.layout is torch.strided
        and not live.is_inference()
        and 0 not in live.stride()  # an expanded tensor cannot be written to
    )


def overwritten(live: Any, value: Any) -> Any:
    """`value`, written into the tensor `live` where it fits, and else a copy of it."""
    if not _fits(live, value):
        return copied(value)
    write_into(live, value)
    return live


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """A copy of `value` on the parameter's device, with its strides and sharding if it fits."""
    if not has_data(value):
        return copied(value)
    plain = value.layout is torch.strided and not inner_tensors(local(value))
    if plain and local(value).shape == local(parameter).shape:
        placed = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
        write_into(placed, value)
        return placed
    return value.detach().to(parameter.device, copy=True)


def address(tensor: Tensor) -> int:
    """Equal for two tensors that start at the same place in memory."""
    shards = local_shards(tensor)
    if not shards:
        return id(tensor)
    tensor = shards[0]
    if inner := inner_tensors(tensor):
        return address(inner[0])
    # In a freed storage the pointer is only an offset, which unrelated tensors share.
    in_memory = tensor.layout is torch.strided and has_data(tensor)
    return (tensor.data_ptr() if in_memory else 0) or id(tensor)


class Originals:
    """The tensors that an object held before its first restore. Every restore goes into them.

    So they are back in place at the end, also if a branch has dropped or replaced them.
    """

    def __init__(self, read: Callable[[], Mapping[Any, Any]]) -> None:
        self._read = read
        self._held: dict[Any, Any] | None = None
        self._written: set[int] = set()

    def begin(self, written: Iterable[Tensor] = ()) -> None:
        """Start a restore. `written` are tensors that already hold their own values."""
        if self._held is None:
            self._held = {k: map_leaves(lambda leaf: leaf, v) for k, v in self._read().items()}
        self._written = set(map(address, written))

    def restored(self, key: Any, value: Any) -> Any:
        """What to store under `key`: a copy of `value`, in the original tensors where it fits."""
        return self._restored((self._held or {}).get(key), value)

    def _restored(self, original: Any, value: Any) -> Any:
        if isinstance(value, Tensor) and _fits(original, value):
            if (start := address(original)) not in self._written:
                self._written.add(start)
                write_into(original, value)
                return original
            # Two names for one tensor stay so only if they are to hold the same value.
            return original if identical(original, value) else copied(value)
        if isinstance(value, dict) and isinstance(original, dict):
            entries = copy.copy(value)
            for name, item in value.items():
                entries[name] = self._restored(original.get(name), item)
            return entries
        if type(value) in (list, tuple) and type(original) is type(value):
            padded = [*original, *[None] * len(value)]
            return type(value)(map(self._restored, padded, value))
        return copied(value)
