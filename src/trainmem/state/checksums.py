"""Checksums cheap enough to take at every step. They detect accidents, not forgeries.

A checksum has one or two parts. The first covers the tensors, arrays and scalars in a value, and
is all that a record of format 1 holds. The second, after a "+", covers the keys of dicts and the
content of objects, if the value has any.
"""

import ctypes
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from trainmem.state.divergence import combined
from trainmem.state.values import (
    SCALARS,
    SEQUENCES,
    as_bytes,
    fields_of,
    fingerprint,
    has_data,
    inner_tensors,
    leaves,
    local,
    memory_of,
)

# A large tensor is first summed into this many 64-bit columns, in one pass on its own device.
# The number is prime, so that reordering rows of any usual width moves them to other columns.
_COLUMNS = 1021
_FOLD_FROM = 32 * 1024  # bytes
_SPARSE_CHUNK = 2**17  # bytes of a sparse tensor that are folded at once
_IN_NUMPY = frozenset({torch.float32, torch.float64, torch.int64, torch.uint8})
_USUAL = _IN_NUMPY | {torch.float16, torch.bfloat16, torch.int32}
_WITH_OWN_MEMORY = (Tensor, torch.nn.Parameter)
_OF_NONE = fingerprint(None)
_TWO_PARTS = re.compile(r"[0-9a-f]{16}\+[0-9a-f]{16}")
_LOWEST_ADDRESS = 2**32


def tensor_checksum(tensor: Tensor) -> int:
    """Of a DTensor, that of this rank's shard. Without data, that of the dtype and shape."""
    tensor = local(tensor)
    dtype = tensor.dtype
    running = _start(dtype, tensor.shape)
    if not has_data(tensor):
        return running
    usual = dtype in _IN_NUMPY and tensor.is_cpu and tensor.layout is torch.strided
    if usual and tensor.nbytes < _FOLD_FROM and (data := _read_directly(tensor)):
        return zlib.crc32(data, running)
    if not tensor.is_cpu:
        return tensor_checksums([tensor])[0]
    for piece in _folded(tensor):
        running = zlib.crc32(_read_directly(piece) or memory_of(piece), running)
    return running


def _read_directly(tensor: Tensor) -> bytes:
    """A small CPU tensor's bytes, faster than through NumPy; empty unless they lie in one run."""
    plain = type(tensor) in _WITH_OWN_MEMORY and tensor.is_contiguous() and not tensor.is_neg()
    address = plain and tensor.data_ptr()
    return ctypes.string_at(address, tensor.nbytes) if address else b""


def tensor_checksums(tensors: Sequence[Tensor]) -> list[int]:
    """`tensor_checksum` of each, with one blocking read for each accelerator."""
    numbers = []
    waiting: dict[torch.device, list[tuple[int, Tensor]]] = defaultdict(list)
    with torch.no_grad():
        for index, tensor in enumerate(map(local, tensors)):
            if tensor.is_cpu or not has_data(tensor):
                numbers.append(tensor_checksum(tensor))
                continue
            numbers.append(_start(tensor.dtype, tensor.shape))
            waiting[tensor.device] += [(index, piece) for piece in _pieces(tensor)]
        for pieces in waiting.values():
            for index, content in _contents(pieces):
                numbers[index] = zlib.crc32(content, numbers[index])
    return numbers


def _pieces(tensor: Tensor) -> list[Tensor]:
    """The bytes of `_folded`, in any dtype and shape. Each call costs time on an accelerator."""
    is_plain = type(tensor) in _WITH_OWN_MEMORY and tensor.layout is torch.strided
    if not (is_plain and tensor.dtype in _USUAL and tensor.is_contiguous()):
        # Copies, since the last piece may be a view that keeps a large copy alive.
        return [piece.clone() for piece in _folded(tensor)]
    size, width = tensor.nbytes, tensor.element_size()
    if size < _FOLD_FROM:
        return [tensor]
    start = int(tensor.storage_offset())
    if start * width % 8:
        return [piece.clone() for piece in _folded(tensor)]
    rows = size // (8 * _COLUMNS)
    row = 8 * _COLUMNS // width  # elements
    columns = tensor.as_strided((rows, row), (row, 1)).view(torch.int64).sum(0)
    return [columns, tensor.as_strided((size // width - rows * row,), (1,), start + rows * row)]


def _contents(pieces: list[tuple[int, Tensor]]) -> Iterator[tuple[int, memoryview]]:
    """The bytes of each piece, in their order. They are all on one device, and are read at once."""
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for _, piece in pieces:
        by_dtype[piece.dtype].append(piece)
    joined = [_flatten_dense_tensors(alike).view(torch.uint8) for alike in by_dtype.values()]
    data = torch.cat(joined).cpu().numpy().data
    places = dict(zip(by_dtype, accumulate(map(len, joined), initial=0), strict=False))
    for index, piece in pieces:
        start = places[piece.dtype]
        places[piece.dtype] += piece.nbytes
        yield index, data[start : places[piece.dtype]]


def _folded(tensor: Tensor) -> tuple[Tensor, ...]:
    """At most 32 KiB that stand for the tensor, on its device."""
    if tensor.layout is not torch.strided and not inner_tensors(tensor):
        dense_size = tensor.numel() * tensor.element_size()
        if dense_size >= _FOLD_FROM:
            return _folded_sparse(tensor, dense_size)
    plain = tensor.dtype in _IN_NUMPY and tensor.layout is torch.strided and tensor.numel() > 1
    plain = plain and not inner_tensors(tensor)
    raw = (
        tensor.view(-1).view(torch.uint8) if plain and tensor.is_contiguous() else as_bytes(tensor)
    )
    if (size := raw.numel()) < _FOLD_FROM:
        return (raw,)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = size - size % (8 * _COLUMNS)
    return raw[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0), raw[whole:]


def _folded_sparse(tensor: Tensor, dense_size: int) -> tuple[Tensor, Tensor]:
    """What `_folded` gives for the dense tensor, which may be far too large to build."""
    entries = tensor.detach().to_sparse_coo().coalesce()
    device = tensor.device
    places = torch.zeros(len(entries.values()), dtype=torch.int64, device=device)
    for index, length in zip(entries.indices(), tensor.shape, strict=False):
        places = places * length + index
    width = entries.values().shape[1:].numel() * tensor.element_size()  # bytes of one entry
    content = as_bytes(entries.values() + 0).view(len(places), width)  # dense, -0.0 becomes 0.0
    whole = dense_size - dense_size % (8 * _COLUMNS)
    columns = torch.zeros(_COLUMNS, dtype=torch.int64, device=device)
    rest = torch.zeros(dense_size - whole, dtype=torch.uint8, device=device)
    rows = max(1, _SPARSE_CHUNK // width)
    for some_places, some_bytes in zip(places.split(rows), content.split(rows), strict=True):
        offsets = some_places[:, None] * width + torch.arange(width, device=device)
        is_folded = offsets < whole
        rest[offsets[~is_folded] - whole] = some_bytes[~is_folded]
        offsets = offsets[is_folded]
        words = some_bytes[is_folded].long() << (offsets % 8 * 8)
        columns.index_add_(0, offsets // 8 % _COLUMNS, words)
    return columns, rest


@lru_cache(maxsize=1024)
def _start(dtype: torch.dtype, shape: torch.Size) -> int:
    return zlib.crc32(f"{dtype}{shape}".encode())


def checksum(value: Any) -> str:
    """A checksum of the data in `value` that is the same in every process."""
    if type(value) is Tensor:
        return combined((tensor_checksum(value),))
    first: list[Any] = []
    second: list[Any] = []
    waiting: list[Any] = []
    _collect((value,), first, second, waiting, ())
    if waiting:
        _read_together(waiting)
    return _joined(first, second)


def checksums(values: Sequence[Any]) -> list[str]:
    """`checksum` of each, with one blocking read for each accelerator."""
    parts: list[tuple[list[Any], list[Any]]] = [([], []) for _ in values]
    waiting: list[Any] = []
    for value, (first, second) in zip(values, parts, strict=True):
        _collect((value,), first, second, waiting, ())
    _read_together(waiting)
    return [_joined(*pieces) for pieces in parts]


def _joined(first: list[Any], second: list[Any]) -> str:
    return f"{combined(first)}+{combined(second)}" if second else combined(first)


def _read_together(waiting: list[tuple[list[Any], int]]) -> None:
    numbers = tensor_checksums([part[index] for part, index in waiting])
    for (part, index), number in zip(waiting, numbers, strict=True):
        part[index] = number


def _collect(
    items: Iterable[Any], first: list[Any], second: list[Any], waiting: list[Any], inside: Any
) -> None:
    """Fill the two parts. A tensor on an accelerator stays in its place, listed in `waiting`."""
    for item in items:
        kind = type(item)
        if kind in (int, float, bool):
            first.append(item)
        elif isinstance(item, Tensor):
            item = local(item)
            if not item.is_cpu:
                waiting.append((first, len(first)))
            first.append(tensor_checksum(item) if item.is_cpu else item)
        elif item is None:
            first.append(_OF_NONE)
        elif kind is str:
            _collect_text(item, first, second)
        elif isinstance(item, SEQUENCES):
            _collect(item, first, second, waiting, inside)
        elif kind is dict or isinstance(item, Mapping):
            if keys := [key if type(key) is str else _stable(key) for key in item]:
                second.append(keys)
                _collect(item.values(), first, second, waiting, inside)
        else:
            _collect_object(item, first, second, waiting, inside)


def _collect_text(text: str, first: list[Any], second: list[Any]) -> None:
    # A checksum of checksums, as of the batches of one update, also keeps the two parts apart.
    if len(text) == 33 and _TWO_PARTS.fullmatch(text):
        text, _, rest = text.partition("+")
        second.append(rest)
    first.append(text)


def _collect_object(
    item: Any, first: list[Any], second: list[Any], waiting: list[Any], inside: Any
) -> None:
    if isinstance(item, set | frozenset):
        members = sorted(map(checksum, item))
        first.append([member[:16] for member in members])
        second += [member for member in members if "+" in member]
        return
    first.append(fingerprint(item))  # of an object, only its type
    if isinstance(item, Enum | torch.dtype | range):
        second.append(getattr(item, "name", None) or repr(item))
    elif not (isinstance(item, (*SCALARS, np.ndarray)) or callable(item) or id(item) in inside):
        _collect((_content(item, bool(inside)),), second, second, waiting, (*inside, id(item)))


def _content(item: Any, nested: bool) -> dict[str, Any]:
    """All fields of a dataclass. Of another object only its arrays, as it may hold a clock."""
    plain = is_dataclass(type(item)) or type(item) is SimpleNamespace
    if not plain and (nested or isinstance(item, torch.optim.Optimizer)):
        return {}
    fields = dict(sorted(fields_of(item).items()))
    if plain:
        return fields
    arrays = {
        name: [leaf for leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray)]
        for name, value in fields.items()
    }
    return {name: held for name, held in arrays.items() if held}


def _stable(key: Any) -> Any:
    """A key as every process has it. One that is an object, or its `id`, counts by its type."""
    if isinstance(key, tuple):
        return tuple(map(_stable, key))
    address = type(key) is int and key >= _LOWEST_ADDRESS
    return key if isinstance(key, SCALARS) and not address else type(key).__name__
