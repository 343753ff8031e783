"""Checksums cheap enough to take at every step. They detect accidents, not forgeries."""

import hashlib
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from trainmem.state.values import as_bytes, fingerprint, leaves

# A large tensor is first summed into this many 64-bit columns, in one pass on its own device.
# The number is prime, so that reordering rows of any usual width moves them to other columns.
_COLUMNS = 1021
_FOLD_FROM = 32 * 1024  # bytes
_IN_NUMPY = frozenset({torch.float32, torch.float64, torch.int64, torch.uint8})
_OF_NONE = fingerprint(None)


def tensor_checksum(tensor: Tensor) -> int:
    dtype = tensor.dtype
    start = _start(dtype, tensor.shape)
    usual = dtype in _IN_NUMPY and tensor.is_cpu and tensor.layout is torch.strided
    if usual and tensor.nbytes < _FOLD_FROM:
        return zlib.crc32(tensor.numpy(force=True).tobytes(), start)
    if tensor.is_meta:
        return start
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    raw = as_bytes(tensor)
    if len(raw) >= _FOLD_FROM:
        if raw.storage_offset() % 8:
            raw = raw.clone()
        whole = len(raw) - len(raw) % (8 * _COLUMNS)
        columns = raw[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0)
        start, raw = zlib.crc32(columns.cpu().numpy().data, start), raw[whole:]
    return zlib.crc32(raw.cpu().numpy().data, start)


@lru_cache(maxsize=1024)
def _start(dtype: torch.dtype, shape: torch.Size) -> int:
    return zlib.crc32(f"{dtype}{shape}".encode())


def combined(parts: Iterable[Any]) -> str:
    """One checksum of several checksums or scalars, in order."""
    return hashlib.blake2b(repr(list(parts)).encode(), digest_size=8).hexdigest()


def checksum(value: Any) -> str:
    """A checksum of the data in `value` that is the same in every process."""
    return combined(map(_leaf_checksum, leaves(value)))


def _leaf_checksum(leaf: Any) -> Any:
    if type(leaf) in (int, float, bool, str):
        return leaf
    if leaf is None:
        return _OF_NONE
    if isinstance(leaf, set | frozenset):
        return sorted(map(checksum, leaf))
    return tensor_checksum(leaf) if isinstance(leaf, Tensor) else fingerprint(leaf)
