"""Tensors that stay on the disk until they are asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class StoredTensor:
    dtype: torch.dtype
    shape: torch.Size
    load: Callable[[], torch.Tensor]


def loaded(value: Any) -> Any:
    return value.load() if isinstance(value, StoredTensor) else value


class OnDemand(Mapping[Any, Any]):
    """A mapping that reads a tensor anew at each use, so that memory holds one at a time."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self.entries = entries

    def __getitem__(self, key: Any) -> Any:
        return loaded(self.entries[key])

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def unloaded(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The entries of any mapping, with a `StoredTensor` for each that would have to be read."""
    return mapping.entries if isinstance(mapping, OnDemand) else mapping


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | StoredTensor)
