"""Two values that differ, in a few words each."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.state.values import identical, tensors

_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlist, _SHORT.maxdict = 80, 3, 3
_SEARCHED = 2**20  # elements compared at a time, which bounds the memory that it takes


def contrast(first: Any, second: Any) -> tuple[str, str, str]:
    """Where inside them the two differ, as an index, and each one's value there."""
    if isinstance(first, Mapping) and isinstance(second, Mapping) and first.keys() == second.keys():
        places = list(first)
    elif isinstance(first, list | tuple) and type(first) is type(second):
        places = list(range(len(first))) if len(first) == len(second) else []
    else:
        places = []
    for place in places:
        if not identical(first[place], second[place]):
            where, ours, theirs = contrast(first[place], second[place])
            return f"[{place!r}]{where}", ours, theirs
    first, second = _as_tensor(first), _as_tensor(second)
    arrays = isinstance(first, Tensor) and isinstance(second, Tensor)
    if arrays and (first.shape, first.dtype) == (second.shape, second.dtype) and first.numel() > 1:
        return _element(first.detach().to_dense(), second.detach().to_dense())
    return "", summary(first), summary(second)


def _as_tensor(value: Any) -> Any:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return torch.from_numpy(value.copy()) if numeric else value


def _element(first: Tensor, second: Tensor) -> tuple[str, str, str]:
    chunks = (tensor.reshape(-1).split(_SEARCHED) for tensor in (first, second))
    for number, (ours, theirs) in enumerate(zip(*chunks, strict=True)):
        if not identical(ours, theirs):
            gaps = (ours.cpu().double() - theirs.cpu().double()).abs().nan_to_num(torch.inf)
            at = int(gaps.masked_fill(ours.isnan().cpu() & theirs.isnan().cpu(), 0).argmax())
            index = np.unravel_index(number * _SEARCHED + at, first.shape)
            return str([int(i) for i in index]), summary(ours[at]), summary(theirs[at])
    return "", summary(first), summary(second)


def summary(value: Any) -> str:
    if isinstance(value, Tensor):
        kind = str(value.dtype).removeprefix("torch.")
        if value.numel() != 1:
            return f"{kind} tensor of shape {tuple(value.shape)}"
        number = value.item()
        return f"{number:.9g}" if value.dtype == torch.float32 else repr(number)
    if isinstance(value, np.generic):
        return repr(value.item())
    if count := len(tensors(value)):
        return f"{count} tensor{'s' * (count > 1)}"
    if isinstance(value, list | dict) and len(value) > 3:
        return f"{len(value)} entries"
    return _SHORT.repr(value)
