"""What is known of a value that the script has yet to compute."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

Labels = frozenset[str]
MOST_OBJECTS = 32  # that one value may stand for; a longer list holds rows of data


@dataclass(frozen=True, eq=False)
class Value:
    labels: Labels = frozenset()
    objects: tuple[Any, ...] = ()  # those that it may be: live ones, or of the classes below
    known: bool = False  # it is its one object, and nothing changes that unseen
    trained: bool = False  # it is a part of the training state, so a change to it changes training
    learned: bool = False  # it is computed from such a part
    # For a whole number with labels: the resumed run's value minus the reference's, if known.
    offset: int | None = None
    above: int | None = None  # it is a counter that has gone beyond this number
    restarts: bool = False  # it is the variable of a loop that has begun anew

    def with_labels(self, labels: Labels) -> "Value":
        if labels <= self.labels:
            return self
        return replace(self, labels=self.labels | labels, offset=None)

    @property
    def constant(self) -> Any:
        """Its object if that is known and the same in both runs, and otherwise `UNKNOWN`."""
        return self.objects[0] if self.known and not self.labels else UNKNOWN


UNKNOWN: Any = object()
NOTHING = Value()


def constant(value: Any) -> Value:
    return Value(objects=(value,), known=True)


def derived(values: Iterable[Value]) -> Value:
    """The result of some computation on these."""
    values = list(values)
    labels = frozenset().union(*(value.labels for value in values))
    return Value(labels, learned=any(value.learned or value.trained for value in values))


def either(values: Iterable[Value]) -> Value:
    """One of these, and which is not known."""
    first, *others = list(values) or [NOTHING]
    if all(other is first for other in others):
        return first
    values = [first, *others]
    objects = {id(item): item for value in values for item in value.objects}
    offsets = {value.offset for value in values if value.labels}
    bounds = [value.above for value in values if value.above is not None]
    return replace(
        derived(values),
        objects=tuple(objects.values())[:MOST_OBJECTS],
        known=len(objects) == 1 and all(value.known for value in values),
        trained=any(value.trained for value in values),
        offset=offsets.pop() if len(offsets) == 1 else None,
        above=min(bounds) if len(bounds) == len(values) else None,
        restarts=any(value.restarts for value in values),
    )


@dataclass(eq=False)
class Namespace:
    """The variables of one call. Those of a running frame, or of a module, start as `live`."""

    live: Any
    file: str
    module: "Namespace | None" = None  # None if this is a module's own
    outer: "Namespace | None" = None  # of the function around this one
    first_argument: Value = NOTHING  # for super()
    declared: dict[str, "Namespace"] = field(default_factory=dict)  # global or nonlocal names
    captured: bool = False  # by a function that is defined inside


@dataclass(eq=False)
class Display:
    """A tuple, list or dict that the source spells out."""

    items: dict[Any, Value]
    is_dict: bool = False


@dataclass(eq=False)
class Repeated:
    """Anything that yields such elements."""

    element: Value


@dataclass(eq=False)
class Function:
    """A `def` or a lambda of the user's, with the variables around it."""

    node: ast.FunctionDef | ast.Lambda
    around: Namespace
    defaults: dict[str, Value]


@dataclass(eq=False)
class Bound:
    """A function with its first arguments, as a method has its object."""

    function: Any
    arguments: tuple[Value, ...]
    keywords: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Instance:
    """An object of one of the user's classes that has yet to be made."""

    kind: type


class NewGenerator:
    """A random generator that has yet to be made."""


@dataclass(eq=False)
class Super:
    instance: Value
    after: type


def display(values: Iterable[Value]) -> Value:
    items = dict(enumerate(values))
    trained = any(item.trained for item in items.values())
    return replace(derived(items.values()), objects=(Display(items),), trained=trained)


def repeated(element: Value) -> Value:
    return replace(derived([element]), objects=(Repeated(element),), trained=element.trained)
