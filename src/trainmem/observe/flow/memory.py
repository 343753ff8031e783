"""The script's variables as they would become, laid over the live objects, which never change."""

import enum
import inspect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import MISSING, attributes
from trainmem.observe.discovery.frames import is_local
from trainmem.observe.discovery.kinds import kind_of
from trainmem.observe.flow.values import NOTHING, Labels, Namespace, Repeated, Value, either
from trainmem.observe.frameworks import package

Location = tuple[int, Any]  # the id of what holds a value, and its name or key there
State = dict[Location, Value]
CONTENTS = ("contents",)  # the key for all that is inside an object, such as a generator's state
NEWEST = ("newest",)  # and that for the item that was appended last
_DEEPEST = 6  # objects inside objects, when one is handed to a library whole
_SETTINGS = ("builtins", "argparse", "types")  # their objects change only where the script says so
_IMMUTABLE = (bool, int, float, str, bytes, type(None), tuple, enum.Enum, type, ModuleType)


class Memory:
    def __init__(self) -> None:
        self.state: State = {}  # what has been stored, on the path that is being followed
        self.initial: State = {}  # the live value of each location that was looked at
        self.stored: dict[Location, set[int]] = defaultdict(set)  # with the lines that do it
        self.reads: list[Location] = []
        self._keys: dict[int, set[Any]] = defaultdict(set)
        self._holders: dict[int, Any] = {}  # keeps them alive, so that ids stay unique

    def is_users(self, kind: Any) -> bool:
        """Is this class or function the user's own?"""
        return is_local(str(getattr(kind, "__module__", "")))

    def location(self, holder: Any, key: Any) -> Location:
        if isinstance(holder, ModuleType):
            holder = vars(holder)
        elif isinstance(holder, Namespace) and holder.module is None:
            holder = holder.live  # a module's globals, however they are reached
        location = (id(holder), key)
        if location not in self.initial:
            self._holders[id(holder)] = holder
            self._keys[id(holder)].add(key)
            self.initial[location] = self._live(holder, key)
        return location

    def has(self, holder: Any, key: Any) -> bool:
        location = self.location(holder, key)
        return location in self.state or self.initial[location] is not NOTHING

    def read(self, holder: Any, key: Any) -> Value:
        location = self.location(holder, key)
        self.reads.append(location)
        return self.with_contents(self.state.get(location, self.initial[location]))

    def labels_read(self, start: int) -> Labels:
        """Of the labelled variables themselves, from this place in `reads` on."""
        return frozenset().union(*(self.initial[at].labels for at in self.reads[start:]))

    def with_contents(self, value: Value) -> Value:
        for item in value.objects:
            if (location := (id(item), CONTENTS)) in self.initial:
                contents = self.state.get(location, self.initial[location])
                value = replace(value.with_labels(contents.labels), known=False)
        return value

    def write(self, holder: Any, key: Any, value: Value, line: int, *, surely: bool) -> None:
        """If it is not `surely` stored here, the old value may remain."""
        location = self.location(holder, key)
        old = self.state.get(location, self.initial[location])
        self.state[location] = value if surely else either([old, value])
        self.stored[location].add(line)

    def mark(self, holder: Any, key: Any, label: str, offset: int | None = None) -> Location:
        """Give a live value a label."""
        location = self.location(holder, key)
        value = self.initial[location].with_labels(frozenset([label]))
        self.initial[location] = replace(value, offset=offset)
        return location

    def link(self, holder: Any, key: Any, child: Any) -> None:
        """Note a step on the way to a labelled value, so that `inside` takes it."""
        location = self.location(holder, key)
        if self.initial[location] is NOTHING and child is not MISSING:
            self.initial[location] = live_value(child)

    def marked_in(self, holder: Any) -> list[Any]:
        """The keys under which it holds a label."""
        keys = list(self._keys.get(id(holder), ()))
        return [key for key in keys if self.inside(self.read(holder, key), depth=2)]

    def release(self, names: Namespace) -> None:
        """The call that had these variables has ended."""
        if not names.captured:
            for key in self._keys.get(id(names), ()):
                self.state.pop((id(names), key), None)

    def changed(self) -> Labels:
        """Of the values that may no longer be what they are now."""
        labels: Labels = frozenset()
        for location, value in self.state.items():
            live = self.initial[location]
            is_number = value.known and type(value.objects[0]) in (int, float, bool)
            if live.labels and not (is_number and live.objects == value.objects):
                labels |= live.labels
        return labels

    def forget(self, labels: Labels) -> None:
        """The objects with these labels have been overwritten whole."""
        for location, live in self.initial.items():
            if location[1] in (CONTENTS, NEWEST) and live.labels & labels:
                self.state[location] = NOTHING

    def inside(self, value: Value, depth: int = _DEEPEST, *, whole: bool = True) -> Labels:
        """Its labels, and those of all that it holds. A module's attributes go their own ways.

        So do those of the user's other objects, unless they are copied or saved `whole`.
        """
        labels = value.labels
        for item in value.objects if depth else ():
            if type(item) is Repeated:
                labels |= item.element.labels
            is_open = whole or not self.is_users(type(item))
            if is_open and not issubclass(type(item), nn.Module | ModuleType | type):
                for key in list(self._keys.get(id(item), ())):
                    labels |= self.inside(self.read(item, key), depth - 1, whole=whole)
        return labels

    def joined(self, states: Iterable[State]) -> State:
        """What holds after any one of several paths."""
        first, *others = states
        if not others:
            return first
        locations = set(first).union(*others)
        return {
            location: either(
                state.get(location, self.initial[location]) for state in (first, *others)
            )
            for location in locations
        }

    def _live(self, holder: Any, key: Any) -> Value:
        item = _stored(holder, key)
        if item is MISSING:
            return NOTHING
        kind = type(holder)
        is_buffer = issubclass(kind, nn.Module) and key in attributes(holder).get("_buffers", ())
        plain = kind is Namespace or kind is type or self.is_users(kind)
        return replace(
            live_value(item),
            known=plain or package(kind.__module__) in _SETTINGS,
            trained=is_buffer or is_trained(item),
        )


def live_value(item: Any) -> Value:
    return Value(objects=(item,), trained=is_trained(item))


def is_trained(item: Any) -> bool:
    if issubclass(type(item), Tensor):
        return issubclass(type(item), nn.Parameter)
    if issubclass(type(item), (*_IMMUTABLE, dict, list, set, FunctionType)):
        return False
    return kind_of(item) in ("module", "optimizer", "scheduler", "scaler", "loader")


def is_mutable(item: Any) -> bool:
    return not issubclass(type(item), _IMMUTABLE)


def _stored(holder: Any, key: Any) -> Any:
    """No property and no `__getattr__` is run. A dict's attributes are its entries here."""
    kind = type(holder)
    if key is CONTENTS or key is NEWEST:
        return MISSING
    if kind is Namespace:
        return holder.live.get(key, MISSING)
    if issubclass(kind, dict) and dict.__contains__(holder, key):
        return dict.__getitem__(holder, key)
    if issubclass(kind, list | tuple) and type(key) is int:
        return holder[key] if -len(holder) <= key < len(holder) else MISSING
    if issubclass(kind, tuple) and key in getattr(kind, "_fields", ()):
        return holder[kind._fields.index(key)]  # type: ignore[attr-defined]
    if not isinstance(key, str) or kind is dict:
        return MISSING
    if issubclass(kind, type):
        return inspect.getattr_static(holder, key, MISSING)
    stored = attributes(holder)
    tables = ("_modules", "_parameters", "_buffers") if issubclass(kind, nn.Module) else ()
    for table in (stored, *(stored.get(name, {}) for name in tables)):
        if key in table:
            return table[key]
    return MISSING
