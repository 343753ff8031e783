"""What lies in a batch or a checkpoint, found without running any of the user's code."""

from collections import deque
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import attributes
from trainmem.observe.discovery.kinds import first_of, is_scalar

_MOST_VALUES = 1000


def contents_of(value: Any, *, enters_objects: bool = False) -> list[Any]:
    """Its first leaves, breadth first. Without `enters_objects`, any object is a leaf."""
    leaves = []
    pending = deque([value])
    room = _MOST_VALUES
    while pending:
        item = pending.popleft()
        inside = _inside(item, enters_objects)
        if inside is None:
            leaves.append(item)
        else:
            children = first_of(inside, room)
            room -= len(children)
            pending += children
    return leaves


def _inside(item: Any, enters_objects: bool) -> Any:
    kind = type(item)
    if issubclass(kind, dict):
        return dict.values(item)
    for container in (list, tuple):
        if issubclass(kind, container):
            return container.__iter__(item)
    is_leaf = is_scalar(kind) or issubclass(kind, Tensor | np.ndarray | nn.Module | type)
    if is_leaf or not enters_objects:
        return None
    return attributes(item).values()
