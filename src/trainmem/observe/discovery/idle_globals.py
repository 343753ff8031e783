"""The globals of the user's modules that are not running. A large project has many thousands."""

import sys
from collections import deque
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.kinds import first_of
from trainmem.state.inventory import kind_of
from trainmem.state.values import fields_of

_SCALARS = (bool, int, float, str, type(None))
_CODE = (FunctionType, ModuleType, partial, type)
_MOST_IN_STATE = 64  # values; a global with more is taken for a table, such as one of models


class IdleGlobals:
    """After a first walk, later ones pass over those that have not changed. It keeps no value."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, str], int] = {}

    def worth_walking(self, module: str, steps: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        kept = []
        for step, value in steps:
            if type(value) in (str, tuple, frozenset) or issubclass(type(value), _CODE):
                continue
            outline = _outline(value)
            if outline is None:
                kept.append((step, value))
                continue
            signature = hash(tuple(outline))
            is_new = (module, step[1]) not in self._first_seen
            has_changed = self._first_seen.setdefault((module, step[1]), signature) != signature
            if has_changed or (is_new and len(outline) < _MOST_IN_STATE):
                kept.append((step, value))
        return kept


def _outline(value: Any) -> list[Any] | None:
    """Its first scalars and lengths. None if it holds what can change in place, as a tensor can."""
    outline: list[Any] = []
    pending = deque([value])
    while pending and len(outline) < _MOST_IN_STATE:
        item = pending.popleft()
        kind = type(item)
        if kind in _SCALARS:
            outline.append(item)
        elif issubclass(kind, Tensor | np.ndarray) or kind_of(item):
            return None
        elif kind in (list, tuple, set, frozenset, deque) or issubclass(kind, dict):
            items = dict.values(item) if issubclass(kind, dict) else item
            outline.append(len(items))
            pending += first_of(items, _MOST_IN_STATE)
        else:
            outline.append(id(item))
            if not issubclass(kind, _CODE) and kind.__module__ not in sys.stdlib_module_names:
                pending += fields_of(item).values()
    return outline
