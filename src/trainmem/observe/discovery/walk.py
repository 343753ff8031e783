"""Find the live state that the script's frames and globals reach. Kinds go by type, never name."""

import enum
import functools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainmem.observe.discovery import access_paths
from trainmem.observe.discovery.access_paths import AccessPath, Scope, Step
from trainmem.state import inventory
from trainmem.state.in_place import address
from trainmem.state.optimizers import is_optimizer
from trainmem.state.values import SCALARS

_DEPTH, _OBJECTS = 10, 50_000
_ENTRIES = 256  # of a container of objects
_LEAVES = 200_000  # of one plain value; anything longer is taken for a data set
_MODULE_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, deque, set, frozenset)
_HOLDS_SETTINGS = ("argparse", "types", "collections", "functools", "queue")


@dataclass
class Found:
    kind: str  # module, optimizer, scheduler, scaler, generator, loader or variable
    type_name: str
    access_paths: list[AccessPath]  # all lead to the same object
    own: bool  # held by the user's code, not inside a library
    path: str = ""


def walk(scope: Scope) -> list[Found]:
    found: dict[Any, Found] = {}
    seen: dict[int, Any] = {}  # keeps the objects alive, so that ids stay unique
    # multiprocessing lists the script a second time, as __mp_main__.
    twin = "__mp_main__" if sys.modules.get("__mp_main__") is sys.modules["__main__"] else ""
    imported = (name for name in list(sys.modules) if name not in (*scope.roots, twin))
    roots = [*scope.roots, *filter(scope.is_own, imported)]
    for root in sorted(roots, key=lambda name: not scope.is_own(name.partition(":")[0])):
        own = scope.is_own(root.partition(":")[0])
        if own or access_paths.package(root.partition(":")[0]) not in sys.stdlib_module_names:
            _walk_root(scope, root, own, found, seen)
    return _named(list(found.values()))


def _walk_root(
    scope: Scope, root: str, own: bool, found: dict[Any, Found], seen: dict[int, Any]
) -> None:
    queue: deque[tuple[AccessPath, Any, bool]] = deque(
        ((root, step), value, own) for step, value in _named_steps("name", scope.root(root))
    )
    while queue and len(seen) < _OBJECTS:
        access_path, value, own = queue.popleft()
        if kind := kind_of(value):
            identity = _identity(value, access_path) if kind == "variable" else id(value)
            entry = found.setdefault(identity, Found(kind, type(value).__name__, [], own))
            entry.access_paths.append(access_path)
        if id(value) in seen or kind in ("variable", "generator", "scaler", "scheduler"):
            continue
        seen[id(value)] = value
        if len(access_path) <= _DEPTH:
            queue.extend(
                ((*access_path, *steps), child, _holds_own(value, scope, own))
                for steps, child in _children(value, kind, scope)
            )


def kind_of(value: Any) -> str | None:
    if known := inventory.kind_of(value):
        return known
    kind = type(value)  # `isinstance` would ask a proxy for its class, and so run its code
    if hasattr(kind, "step") and _is_optimizer(value):
        return "optimizer"
    return "variable" if is_plain(value) and not _is_record(value) else None


def _is_optimizer(value: Any) -> bool:
    # A framework's wrapper only passes calls on: the walk finds the optimizer inside it.
    if access_paths.package(type(value).__module__) in access_paths.FRAMEWORKS - {
        "torch",
        "transformers",
    }:
        return False
    try:
        return is_optimizer(value)
    except Exception:
        return False


def is_plain(value: Any) -> bool:
    """Is this data alone, of a size worth comparing, in containers that another run can load?"""
    pending, budget = [value], _LEAVES
    while pending:
        item = pending.pop()
        kind = type(item)
        if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
            budget -= len(item)
            pending += [*islice(item, _LEAVES), *islice(item.values(), _LEAVES)]
        elif kind in _CONTAINERS or (issubclass(kind, tuple) and kind.__module__ == "__main__"):
            budget -= len(item)
            pending += islice(item, _LEAVES)
        elif not (_is_array(kind) or _is_scalar(kind)):
            return False
        if budget < 0:
            return False
    return True


def _is_array(kind: type) -> bool:
    """A subclass counts too, unless no other run could import it."""
    return kind is np.ndarray or (issubclass(kind, Tensor) and "<locals>" not in kind.__qualname__)


def _is_scalar(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, np.generic)


def _is_record(value: Any) -> bool:
    """A dict of named entries, such as {"step": 3, "best": 0.1}, is taken entry by entry."""
    if not isinstance(value, dict) or not 0 < len(value) <= _ENTRIES:
        return False
    named = all(isinstance(key, str) for key in value)
    return named and not all(isinstance(item, Tensor) for item in value.values())


def _identity(value: Any, access_path: AccessPath) -> Any:
    if _is_scalar(type(value)) or (isinstance(value, tuple) and not value):
        return access_path
    items = list(value.values()) if isinstance(value, dict) else value
    if isinstance(items, list) and len(items) > 1 and all(type(i) is Tensor for i in items):
        return tuple(map(address, items))  # a dict and its `state_dict()` are one thing
    return id(value)


def _holds_own(value: Any, scope: Scope, inherited: bool) -> bool:
    kind = type(value)
    if issubclass(kind, (nn.Module, DataLoader, Dataset, Sampler)):
        return True
    if issubclass(kind, type) or scope.is_own(str(kind.__module__)):
        return True
    return inherited and kind.__module__ in ("builtins", *_HOLDS_SETTINGS)


def _children(value: Any, kind: str | None, scope: Scope) -> Iterator[tuple[AccessPath, Any]]:
    if kind == "module":
        for name, module in value.named_modules():
            prefix = tuple(("attribute", part) for part in name.split(".") if part)
            for step, child in _named_steps("attribute", module):
                # The sizes and options of torch's own layers are many, and never move.
                stock = type(module).__module__.startswith("torch.") and type(child) is not float
                if step[1] not in _MODULE_OWN and not (stock and is_plain(child)):
                    yield (*prefix, step), child
        return
    for step, child in _steps(value, scope):
        # An optimizer's adapter takes its data. What else it points to may be state too.
        if kind != "optimizer" or not (is_plain(child) or step[1] in ("state", "param_groups")):
            yield (step,), child


def _steps(value: Any, scope: Scope) -> list[tuple[Step, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        entries = islice(dict.items(value), _ENTRIES)
        return [(("item", key), item) for key, item in entries if type(key) in (str, int)]
    if issubclass(kind, list | tuple):
        return [(("item", index), item) for index, item in enumerate(value[:_ENTRIES])]
    if kind is GeneratorType or kind is FunctionType:
        return _named_steps("name", value) if _is_own_code(value, scope) else []
    if issubclass(kind, type):
        return _named_steps("attribute", value) if scope.is_own(str(value.__module__)) else []
    opaque = (ModuleType, MethodType, Tensor, np.ndarray, enum.Enum, _BaseDataLoaderIter)
    standard = access_paths.package(str(kind.__module__)) in sys.stdlib_module_names
    namespace = (
        issubclass(kind, SimpleNamespace | functools.partial) or kind.__module__ == "argparse"
    )
    if issubclass(kind, opaque) or (standard and not namespace):
        return []
    return _named_steps("attribute", value)


def _is_own_code(value: Any, scope: Scope) -> bool:
    if isinstance(value, FunctionType):
        return scope.is_own(str(value.__module__))
    return value.gi_frame is not None and scope.is_own(access_paths.module_of(value.gi_frame))


def _named_steps(kind: str, value: Any) -> list[tuple[Step, Any]]:
    entries = access_paths.variables(value) if kind == "name" else access_paths.attributes(value)
    return [
        ((kind, name), child)
        for name, child in list(entries.items())
        if isinstance(name, str) and not name.startswith(("__", "."))
    ]


def _named(found: list[Found]) -> list[Found]:
    """Give each a path that no other has. Where two functions use one name, say which."""
    taken = {"random", "numpy.random"}
    for entry in found:
        access_path = min(
            entry.access_paths, key=lambda access_path: "._" in access_paths.label(access_path)
        )
        entry.path = access_paths.label(access_path)
        if entry.path in taken:
            entry.path += f" (in {access_path[0].rpartition(':')[2]})"
        while entry.path in taken:
            entry.path += "'"
        taken.add(entry.path)
    return found
