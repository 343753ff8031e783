"""What kind of state an object is. Kinds go by type, and never by name."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, Literal, cast

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.iterators import is_iterator, upcoming
from trainmem.observe.discovery.limits import MOST_ENTRIES, MOST_LEAVES
from trainmem.observe.frameworks import wraps_optimizers
from trainmem.state import inventory
from trainmem.state.optimizers import is_optimizer
from trainmem.state.values import SCALARS, has_data, local

Kind = Literal["module", "optimizer", "scheduler", "scaler", "generator", "loader", "variable"]
_CONTAINERS = (list, tuple, deque, set, frozenset)


def kind_of(value: Any) -> Kind | None:
    if known := inventory.kind_of(value):
        return cast(Kind, known)
    # `isinstance` would ask a proxy for its class, and so run its code.
    if hasattr(type(value), "step") and _is_optimizer(value):
        return "optimizer"
    if is_iterator(value):
        return "variable" if (items := upcoming(value)) is not None and is_plain(items) else None
    return "variable" if is_plain(value) and not _is_record(value) else None


def _is_optimizer(value: Any) -> bool:
    try:
        return not wraps_optimizers(type(value).__module__) and is_optimizer(value)
    except Exception:  # from a `__getattr__` of the user's; the walk then enters it as any object
        return False


def is_plain(value: Any) -> bool:
    """Is this data alone, of a size worth comparing, in containers that another run can load?"""
    pending = [value]
    budget = MOST_LEAVES
    while pending:
        item = pending.pop()
        kind = type(item)
        if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
            budget -= len(item)
            pending += first_of(item, MOST_LEAVES) + first_of(item.values(), MOST_LEAVES)
        elif kind in _CONTAINERS or (issubclass(kind, tuple) and kind.__module__ == "__main__"):
            budget -= len(item)
            pending += first_of(item, MOST_LEAVES)
        elif not (_is_array(kind) or is_scalar(kind)):
            return False
        elif issubclass(kind, Tensor) and not (has_data(item) or local(item).is_meta):
            return False  # a view of memory that FSDP has freed
        if budget < 0:
            return False
    return True


def first_of(container: Iterable[Any], count: int) -> list[Any]:
    """With `chain`, one call both starts and ends the iteration, so no other thread cuts in."""
    return list(islice(chain(container), count))


def held_still(value: Any) -> Any:
    """A plain value in new containers, since another thread may be changing the script's own.

    Each is copied in one call, during which no other thread runs. The leaves are shared.
    """
    kind = type(value)
    if issubclass(kind, dict):
        entries = value.copy()
        for key, item in list(entries.items()):
            entries[key] = held_still(item)
        return entries
    if kind is deque:
        return deque(map(held_still, list(value)), value.maxlen)
    if kind in (list, tuple):
        return kind(map(held_still, list(value)))
    return value.copy() if kind is set else value


def _is_array(kind: type) -> bool:
    """A subclass counts too, unless no other run could import it."""
    return kind is np.ndarray or (issubclass(kind, Tensor) and "<locals>" not in kind.__qualname__)


def is_scalar(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, np.generic | PurePath)


def _is_record(value: Any) -> bool:
    """A dict of named entries, such as {"step": 3, "best": 0.1}, is taken entry by entry."""
    if not isinstance(value, dict) or not 0 < len(value) <= MOST_ENTRIES:
        return False
    entries = value.copy()  # which no other thread changes
    named = all(isinstance(key, str) for key in entries)
    return named and not all(isinstance(item, Tensor) for item in entries.values())
