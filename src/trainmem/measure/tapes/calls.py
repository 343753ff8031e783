"""A recorded call, and how a list of them is played."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trainmem.measure.tapes.containers import held_tensors
from trainmem.observe.compat.pytorch import SharedCasts, eager
from trainmem.observe.discovery.frames import Caller
from trainmem.observe.places import Location
from trainmem.state.rng import GeneratorAdapter
from trainmem.state.values import SCALARS, fields_of, leaves, map_leaves

# "data" loads a constant, "setting" gives a module's attribute the script's value, "effect" is any
# other call that acts on the state, and at a "mark" the script's state was sampled.
Kind = Literal["data", "op", "module", "backward", "step", "effect", "setting", "result", "mark"]


@dataclass(frozen=True)
class Slot:
    """A tensor that an earlier call returned."""

    number: int


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor that is looked up at each replay, since a module may rebind it."""

    holder: dict[Any, Any]
    key: Any


@dataclass(frozen=True, eq=False)
class Wrapped:
    """An object with tensors in its fields, such as a dataclass or a distribution."""

    shell: Any
    fields: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Steady:
    """A number that follows the count of updates, and so goes by position and not by tape."""

    values: list[float]


class Closure:
    """Stands for the closure that an optimizer's step was given."""


@dataclass(eq=False)
class Constant:
    value: Tensor  # on the CPU
    device: torch.device
    requires_grad: bool
    is_spooled: bool = False

    def placed(self, value: Tensor | None = None) -> Tensor:
        """`value` is a private copy to use in place of the recorded one."""
        placed = self.value.to(self.device, copy=True) if value is None else value.to(self.device)
        return placed.requires_grad_() if self.requires_grad else placed


@dataclass(eq=False)
class RecordedCall:
    kind: Kind
    name: str
    function: Any = None
    arguments: Any = ((), {})  # positional and by keyword, with the classes above for tensors
    location: Location | None = None
    reads: list[int] = field(default_factory=list)  # slots
    results: list[int | None] = field(default_factory=list)  # a slot for each tensor returned
    writes: set[int] = field(default_factory=set)  # the groups of aliases that it changes in place
    module: Any = None
    constant: Constant | None = None
    grad: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    casts: int | None = None  # the autocast block whose cache of cast weights it shares
    rng: list[tuple[GeneratorAdapter, Any]] = field(default_factory=list)  # of those that it drew
    in_closure: bool = False
    sample: Tensor | None = None  # of its first result, to find where a replay goes astray
    scalar: int | None = None  # the slot of its first result that is one real number
    caller: Caller | None = None  # of a module that may be evaluating
    original: "RecordedCall | None" = None  # if it is a copy

    @property
    def line(self) -> str:
        return self.location.line if self.location else "an unknown line"


@dataclass(eq=False)
class Program:
    """Calls in the order in which they run."""

    calls: Sequence[RecordedCall]

    @cached_property
    def last_uses(self) -> dict[int, list[int]]:
        """By a call's id, the slots to free after it, as the script frees its variables."""
        last = {
            slot: id(call)
            for call in self.calls
            for slot in (*call.results, *call.reads)
            if slot is not None
        }
        by_call: dict[int, list[int]] = {}
        for slot, call in last.items():
            by_call.setdefault(call, []).append(slot)
        return by_call


@dataclass
class Player:
    """One pass through a program."""

    position: int = 0  # updates since the start of the branch
    data: Mapping[int, Tensor] = field(default_factory=dict)  # by slot
    own_rng: bool = False  # draw what the script drew
    evaluating: bool = False
    after: Callable[[RecordedCall, Any], None] | None = None  # hears each call's result

    def __post_init__(self) -> None:
        self.slots: dict[int, Tensor] = {}
        self._closure: list[RecordedCall] = []
        self._casts = SharedCasts()

    def play(self, program: Program) -> Any:
        """Returns the result of the last call."""
        self._free, result = program.last_uses, None
        with eager(), closing(self._casts):
            for call in program.calls:
                if call.in_closure and not self.evaluating:
                    self._closure.append(call)
                    continue
                result = None  # or it would outlive its slot
                result = self._run(call)
                if call.kind == "step":
                    self._closure = []
        return result

    def _play_closure(self) -> Any:
        result = None
        for call in self._closure:
            result = None
            result = self._run(call)
        self._casts.close()
        return result

    def _run(self, call: RecordedCall) -> Any:
        result = self._result_of(call)
        if call.results:
            returned = zip(call.results, held_tensors(result), strict=False)
            self.slots.update((slot, tensor) for slot, tensor in returned if slot is not None)
        if self.after:
            self.after(call, result)
        for slot in self._free.get(id(call), ()):
            self.slots.pop(slot, None)
        return result

    def _result_of(self, call: RecordedCall) -> Any:
        if call.constant:
            given = self.data.get(call.results[0] or 0)
            # A closure may run several times, and each run may edit its data.
            return call.constant.placed(
                given.clone() if self._closure and given is not None else given
            )
        if call.kind == "mark" or (self.evaluating and call.name == "training"):
            return None
        args, kwargs = map_leaves(self._filled, call.arguments)
        if self.evaluating and kwargs.get("training") is True:  # a functional dropout
            kwargs["training"] = False
        if self.own_rng or self.evaluating:
            for adapter, state in call.rng:
                adapter.write(state)
        if call.kind != "setting":
            self._casts.go_on(call.casts, is_casting=bool(call.autocast))
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call.grad and self._wants_gradients))
            for device, dtype in call.autocast:
                stack.enter_context(
                    torch.autocast(device, dtype, cache_enabled=call.casts is not None)
                )
            return call.function(*args, **kwargs)

    @cached_property
    def _wants_gradients(self) -> bool:
        return not self.evaluating or torch.is_grad_enabled()

    def _filled(self, leaf: Any) -> Any:
        kind = type(leaf)
        if kind is Slot:
            return self.slots[leaf.number]
        if kind is Held:
            return leaf.holder[leaf.key]
        if kind is Steady:
            return leaf.values[min(self.position, len(leaf.values) - 1)]
        if kind is Wrapped:
            return rebuilt(leaf.shell, map_leaves(self._filled, leaf.fields))
        return self._play_closure if kind is Closure else leaf


def rebuilt(shell: Any, fields: Mapping[str, Any]) -> Any:
    if type(shell) is slice:
        return slice(*fields.values())
    whole = copy.copy(shell)
    for name, value in fields.items():
        object.__setattr__(whole, name, value)
    return whole


def wrapped(value: Any, template: Callable[[Any], Any]) -> Wrapped:
    """The shell keeps none of the object's tensors alive."""
    if type(value) is slice:
        parts = {"start": value.start, "stop": value.stop, "step": value.step}
        return Wrapped(slice(None), template(parts))
    parts = {name: part for name, part in fields_of(value).items() if held_tensors(part)}
    return Wrapped(rebuilt(value, dict.fromkeys(parts)), template(parts))


def argument_leaves(arguments: Any) -> Iterator[Any]:
    for leaf in leaves(arguments):
        if type(leaf) is Wrapped:
            yield from argument_leaves(leaf.fields)
        else:
            yield leaf


def plain_arguments(call: RecordedCall) -> list[Any]:
    """Its numbers and texts. Anything else, a tensor included, stands by its type."""
    return [
        leaf
        if isinstance(leaf, (*SCALARS, np.ndarray, torch.dtype))
        else repr(leaf)
        if type(leaf) is slice
        else type(leaf).__name__
        for leaf in argument_leaves(call.arguments)
    ]
