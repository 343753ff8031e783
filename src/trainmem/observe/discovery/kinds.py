"""What kind of state an object is. Kinds go by type, and never by name."""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, Literal, cast

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.iterators import is_iterator, upcoming
from trainmem.observe.discovery.limits import FEW_LEAVES, MOST_ENTRIES, MOST_LEAVES
from trainmem.observe.frameworks import wraps_optimizers
from trainmem.state import inventory
from trainmem.state.optimizers import is_optimizer
from trainmem.state.sampling import thinned
from trainmem.state.values import SCALARS, fields_of, has_data, local

Kind = Literal["module", "optimizer", "scheduler", "scaler", "generator", "loader", "variable"]
_CONTAINERS = (list, tuple, deque, set, frozenset)
_SCALAR_TYPES = frozenset(SCALARS)


def kind_of(value: Any, *, is_light: bool = False) -> Kind | None:
    """With `is_light`, a long container is judged by a sample of its items."""
    if known := inventory.kind_of(value):
        return cast(Kind, known)
    # `isinstance` would ask a proxy for its class, and so run its code.
    if hasattr(type(value), "step") and _may_be_optimizer(value) and _is_optimizer(value):
        return "optimizer"
    if is_iterator(value):
        return "variable" if (items := upcoming(value)) is not None and is_plain(items) else None
    if _is_record(value):
        return None
    return "variable" if is_plain(value, is_light=is_light) else None


def _may_be_optimizer(value: Any) -> bool:
    """An environment has a `step` too, and its `__getattr__` or its properties are the user's."""
    return hasattr(type(value), "zero_grad") or "param_groups" in fields_of(value)


def _is_optimizer(value: Any) -> bool:
    try:
        return not wraps_optimizers(type(value).__module__) and is_optimizer(value)
    except Exception:  # from a `__getattr__` of the user's; the walk then enters it as any object
        return False


def is_plain(value: Any, *, is_light: bool = False) -> bool:
    """Is this data alone, of a size worth comparing, in containers that another run can load?"""
    if type(value) in _SCALAR_TYPES:
        return True
    answer = _is_plain_within(value, _few_leaves(value) if is_light else MOST_LEAVES)
    if answer is None and is_light:
        answer = _is_plain_within(thinned(value), MOST_LEAVES)
    return bool(answer)


def has_few_leaves(value: Any) -> bool:
    return _is_plain_within(value, _few_leaves(value)) is not None


def _few_leaves(value: Any) -> int:
    """A long container of tensors may be an average. Any other is taken for rows of data."""
    items = dict.values(value) if issubclass(type(value), dict) else value
    is_container = issubclass(type(value), dict) or type(value) in _CONTAINERS
    first = first_of(items, 1) if is_container else []
    return FEW_LEAVES if first and issubclass(type(first[0]), Tensor) else 2 * MOST_ENTRIES


def _is_plain_within(value: Any, most_leaves: int) -> bool | None:
    """None if it has more leaves than that."""
    pending = [value]
    budget = most_leaves
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind in _SCALAR_TYPES:
            continue
        is_dict = issubclass(kind, dict) and kind.__module__ in ("builtins", "collections")
        is_named_tuple = issubclass(kind, tuple) and kind.__module__ == "__main__"
        if is_dict or is_named_tuple or kind in _CONTAINERS:
            budget -= len(item)
            if budget < 0:
                return None
            pending += first_of(item, most_leaves)
            pending += first_of(item.values(), most_leaves) if is_dict else ()
        elif not _is_plain_leaf(item):
            return False
    return True


def _is_plain_leaf(leaf: Any) -> bool:
    kind = type(leaf)
    if not issubclass(kind, Tensor):
        return kind is np.ndarray or is_scalar(kind)
    if "<locals>" in kind.__qualname__:
        return False  # no other run could import its class
    # A nested tensor has no shape. One without data may be a view of memory that FSDP has freed.
    return not local(leaf).is_nested and (has_data(leaf) or local(leaf).is_meta)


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


def is_scalar(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, np.generic | PurePath)


def _is_record(value: Any) -> bool:
    """A dict of named entries, such as {"step": 3, "best": 0.1}, is taken entry by entry."""
    if not issubclass(type(value), dict) or not 0 < dict.__len__(value) <= MOST_ENTRIES:
        return False
    entries = first_of(dict.items(value), MOST_ENTRIES)
    is_named = all(issubclass(type(key), str) for key, _ in entries)
    return is_named and not all(issubclass(type(item), Tensor) for _, item in entries)
