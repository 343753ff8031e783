"""Checksums of the batch that an update trains on, with no hook on any forward pass."""

import time
import weakref
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.observe.discovery.access_paths import Scope, variables
from trainmem.observe.discovery.contents import contents_of
from trainmem.observe.discovery.kinds import is_plain, is_scalar
from trainmem.records.samples import sample_of
from trainmem.state.checksums import checksums
from trainmem.state.sampling import thinned
from trainmem.watching.moments import FROM_THE_LOADER

_MOST_VARIABLES = 8  # in one row
_MOST_TENSORS = 16  # of one variable; one with more holds many batches, or a model's weights


@dataclass
class Batch:
    """One update's, as far as it was looked for."""

    data: dict[str, list[Any]]  # by the variable or the loader that it was found in
    indices: str  # a checksum of those of its rows, if a DataLoader chose them
    seconds: float  # that looking for it took
    epoch: int = 0  # of that DataLoader

    def checksums(self) -> dict[str, str]:
        """This waits for the device."""
        values = [list(map(thinned, filter(is_plain, data))) for data in self.data.values()]
        return dict(zip(self.data, checksums(values), strict=True))

    def samples(self) -> dict[str, list[Tensor]]:
        """A few elements of each part, with no wait."""
        parts = islice(self.data.items(), _MOST_VARIABLES)
        samples = {name: sample_of(list(filter(_is_cheap, data))) for name, data in parts}
        return {name: sample for name, sample in samples.items() if sample}


class Batches:
    """It is a DataLoader's last one, or else the new data in the variables of the running code."""

    def __init__(self) -> None:
        self._in_variables: dict[str, list[Tensor]] = {}
        self._seconds = 0.0
        self._old: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def look(self) -> None:
        """At a backward pass, where the step's own function is still running."""
        began = time.perf_counter()
        scope = Scope(is_light=True, suspended={})
        self._in_variables = {}
        for root, holder in scope.roots.items():
            if scope.is_users(root.partition(":")[0]):
                for name, value in list(variables(holder).items()):
                    data = _data_in(value)
                    if any(id(tensor) not in self._old for tensor in data):
                        self._in_variables[name] = data
        self._seconds += time.perf_counter() - began

    def take(self, from_loader: list[Any], indices: str, epoch: int) -> Batch:
        """`from_loader` holds a DataLoader's last batch, if that has been kept."""
        batch: dict[str, Any] = self._in_variables
        self._in_variables = {}
        self._old.update((id(tensor), tensor) for data in batch.values() for tensor in data)
        if from_loader:
            leaves = contents_of(from_loader, enters_objects=True)
            batch = {FROM_THE_LOADER: list(filter(_is_data, leaves))}
        seconds, self._seconds = self._seconds, 0.0
        return Batch(batch, indices, seconds, epoch)


def _is_cheap(leaf: Any) -> bool:
    """To sample, with no call of a subclass and no copy to a device."""
    if type(leaf) is not Tensor or leaf.layout is not torch.strided or leaf.is_nested:
        return False
    return is_plain(leaf) and (leaf.is_cpu or leaf.is_contiguous())


def _is_data(leaf: Any) -> bool:
    return is_scalar(type(leaf)) or issubclass(type(leaf), Tensor | np.ndarray)


def _data_in(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_TENSORS:
        items = list(value.values() if type(value) is dict else value)
    else:
        items = [value]
    plain = (item for item in items if type(item) is Tensor and is_plain(item))
    return [tensor for tensor in plain if tensor.ndim and not tensor.requires_grad]
