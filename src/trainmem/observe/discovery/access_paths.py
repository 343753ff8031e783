"""Access paths: how a value is reached from the script's frames, for another run to follow.

An access path is a root, which names a running function or a module, and then steps.
"""

import ctypes
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType
from typing import Any

Step = tuple[str, Any]  # ("name" | "attribute" | "item", key)
AccessPath = tuple[Any, ...]

MISSING: Any = object()
FRAMEWORKS = frozenset(
    {
        *("torch", "torchdata", "lightning", "pytorch_lightning", "lightning_fabric", "trainmem"),
        *("transformers", "accelerate", "ignite", "hydra", "click", "typer", "fire", "absl"),
    }
)
_HERE = tuple(str(Path(__file__).parents[2] / name) for name in ("observe", "script"))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def stack() -> list[FrameType]:
    """The running frames, innermost first, without the watcher's."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HERE):
            frames.append(frame)
        frame = frame.f_back
    return frames


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def function_of(frame: FrameType) -> str:
    return f"{module_of(frame)}:{frame.f_code.co_qualname}"


def package(module: str) -> str:
    return module.partition(".")[0]


def is_library(module: str) -> bool:
    return package(module) in FRAMEWORKS or package(module) in sys.stdlib_module_names


@functools.cache
def is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return not isinstance(file, str) or file.startswith(_INSTALLED) or "site-packages" in file


def users_line() -> str | None:
    """The innermost running line of the user's own code, such as "train.py:88"."""
    frames = [frame for frame in stack() if not is_library(module_of(frame))]
    own = [f for f in frames if module_of(f).endswith("main__") or not is_installed(module_of(f))]
    for frame in (own or frames)[:1]:
        file = Path(frame.f_code.co_filename)
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file.name
        return f"{shown}:{frame.f_lineno}"
    return None


class Scope:
    """The roots at one moment: frames from the outermost in, each after its module's globals."""

    def __init__(self) -> None:
        frames = [f for f in stack()[::-1] if module_of(f) != "torch.nn.modules.module"]
        self._running = {package(module_of(frame)) for frame in frames}
        self.roots: dict[str, Any] = {}
        for frame in frames:
            if self.is_own(module_of(frame)):
                self.roots[module_of(frame)] = frame.f_globals
            if frame.f_code.co_name != "<module>":
                self.roots[function_of(frame)] = frame

    def is_own(self, module: str) -> bool:
        """Is this the user's code: not installed, or installed and running without a framework?"""
        if module in ("__main__", "__mp_main__"):
            return True
        return not is_library(module) and (
            package(module) in self._running or not is_installed(module)
        )

    def root(self, name: str) -> Any:
        if name in self.roots:
            return self.roots[name]
        return vars(sys.modules[name]) if name in sys.modules else MISSING

    def get(self, access_path: AccessPath) -> Any:
        return follow(self.root(access_path[0]), access_path[1:])

    def set(self, access_path: AccessPath, value: Any) -> None:
        parent = self.get(access_path[:-1])
        kind, key = access_path[-1]
        if isinstance(parent, GeneratorType):
            parent = parent.gi_frame
        if isinstance(parent, FrameType):
            parent.f_locals[key] = value
            if sys.version_info < (3, 13):  # until then f_locals is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(parent), ctypes.c_int(0))
        elif isinstance(parent, FunctionType) and kind == "name":
            _cells(parent)[key].cell_contents = value
        elif kind == "attribute" and key in attributes(parent).get("_modules", ()):
            attributes(parent)["_modules"][key] = value
        elif kind == "attribute":
            (setattr if isinstance(parent, type) else object.__setattr__)(parent, key, value)
        elif parent is not MISSING and not isinstance(parent, tuple):
            parent[key] = value


def follow(value: Any, steps: AccessPath) -> Any:
    for kind, key in steps:
        if value is MISSING:
            break
        if kind == "name":
            value = variables(value).get(key, MISSING)
        elif kind == "attribute":
            own = attributes(value)
            value = own.get(key, own.get("_modules", {}).get(key, MISSING))
        elif isinstance(value, dict):
            value = dict.get(value, key, MISSING)
        else:
            inside = isinstance(value, list | tuple) and isinstance(key, int) and key < len(value)
            value = value[key] if inside else MISSING
    return value


def variables(scope: Any) -> Any:
    """The variables of a frame, a suspended generator, a closure or a module's globals."""
    if isinstance(scope, GeneratorType):
        scope = scope.gi_frame
    if isinstance(scope, FrameType):
        return scope.f_locals
    if isinstance(scope, FunctionType):
        return dict(_filled(_cells(scope)))
    return scope if isinstance(scope, dict) else {}


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _filled(cells: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, cell in cells.items():
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def attributes(value: Any) -> Any:
    """Stored attributes only: no property or `__getattr__` of the user's is ever run."""
    if isinstance(value, type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        slots = {}
        for name in getattr(type(value), "__slots__", ()):
            try:
                slots[name] = object.__getattribute__(value, name)
            except AttributeError:
                continue
        return slots


def label(access_path: AccessPath) -> str:
    """The access path as the script would write it."""
    steps = (f"[{key!r}]" if kind == "item" else f".{key}" for kind, key in access_path[1:])
    imported = ":" not in access_path[0] and access_path[0] != "__main__"
    return (access_path[0] * imported + "".join(steps)).lstrip(".")
