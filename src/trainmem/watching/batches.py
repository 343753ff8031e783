"""Checksums of the batch that an update trains on, with no hook on any forward pass."""

import weakref
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.access_paths import Scope, variables
from trainmem.observe.discovery.contents import contents_of
from trainmem.observe.discovery.kinds import is_plain, is_scalar
from trainmem.state.checksums import checksums
from trainmem.state.sampling import thinned
from trainmem.watching.moments import FROM_THE_LOADER

_MOST_TENSORS = 16  # of one variable; one with more holds many batches, or a model's weights


class Batches:
    """It is a DataLoader's last one, or else the new data in the variables of the running code."""

    def __init__(self) -> None:
        self._in_variables: dict[str, list[Tensor]] = {}
        self._old: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def look(self) -> None:
        """At a backward pass, where the step's own function is still running."""
        scope = Scope(is_light=True, suspended={})
        self._in_variables = {}
        for root, holder in scope.roots.items():
            if scope.is_users(root.partition(":")[0]):
                for name, value in list(variables(holder).items()):
                    data = _data_in(value)
                    if any(id(tensor) not in self._old for tensor in data):
                        self._in_variables[name] = data

    def take(self, from_loader: list[Any]) -> dict[str, str]:
        """`from_loader` holds a DataLoader's last batch, if it has given one."""
        batch: dict[str, Any] = self._in_variables
        self._in_variables = {}
        self._old.update((id(tensor), tensor) for data in batch.values() for tensor in data)
        if from_loader:
            leaves = contents_of(from_loader, enters_objects=True)
            batch = {FROM_THE_LOADER: list(filter(_is_data, leaves))}
        values = [list(map(thinned, filter(is_plain, data))) for data in batch.values()]
        return dict(zip(batch, checksums(values), strict=True))


def _is_data(leaf: Any) -> bool:
    return is_scalar(type(leaf)) or issubclass(type(leaf), Tensor | np.ndarray)


def _data_in(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_TENSORS:
        items = list(value.values() if type(value) is dict else value)
    else:
        items = [value]
    plain = (item for item in items if type(item) is Tensor and is_plain(item))
    return [tensor for tensor in plain if tensor.ndim and not tensor.requires_grad]
