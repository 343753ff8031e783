"""Notice what a script does between updates in plain Python: it resets an optimizer, or a mode."""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from trainmem.measure.tapes.calls import RecordedCall
from trainmem.observe.discovery.frames import users_line
from trainmem.observe.patches import Patches
from trainmem.observe.places import Location
from trainmem.state.optimizers import held_parameters, innermost

RESET = "reset"  # the name of the call that repeats the script's edit of an optimizer's state
_MOST_FLIPS = 10_000


class Resets:
    """Compares each optimizer's slots with those that its last step left."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        cores = [core for optimizer in optimizers for core in innermost(optimizer)]
        self._optimizers = [
            core for core in cores if isinstance(getattr(core, "state", None), dict)
        ]
        self._in_use = {id(core): core for core in self._optimizers}  # it, or its successor
        self._location: Location | None = None
        self.clash: Location | None = None  # an optimizer was stepped after it had been replaced
        self.remember()

    def remember(self) -> None:
        self._location = None
        self._known = [self._slots(optimizer) for optimizer in self._optimizers]

    def _slots(self, optimizer: Any) -> dict[tuple[int, str], Any]:
        """Tensors are held weakly: the line that lets go of one is the line of the reset."""
        return {
            (index, name): weakref.ref(value, self._let_go) if isinstance(value, Tensor) else value
            for index, parameter in enumerate(held_parameters(optimizer))
            for name, value in optimizer.state.get(parameter, {}).items()
        }

    def _let_go(self, _: Any) -> None:
        self._location = self._location or users_line()

    def edits(self) -> list[RecordedCall]:
        """A call for each optimizer that the script has edited. Its argument is the new slots."""
        calls = []
        for optimizer, known in zip(self._optimizers, self._known, strict=True):
            parameters = held_parameters(optimizer)
            now = {
                (index, name): value
                for index, parameter in enumerate(parameters)
                for name, value in optimizer.state.get(parameter, {}).items()
            }
            dropped = [slot for slot in known if slot not in now]
            new = [
                slot for slot in now if slot not in known or not _is_same(known[slot], now[slot])
            ]
            if dropped or new:
                edit = partial(_edit, optimizer, parameters, dropped, new)
                values = [now[slot] for slot in new]
                calls.append(RecordedCall("effect", RESET, edit, ((values,), {}), self._location))
        if calls:
            self.remember()
        return calls

    def on_new_optimizer(self, new: Any, patches: Patches) -> None:
        """One of the same kind for the same weights steps through the old, with its own state."""
        weights = list(map(id, held_parameters(new)))
        for old in self._optimizers:
            if type(old) is type(new) and list(map(id, held_parameters(old))) == weights:
                step = MethodType(partial(self._step_as, old, users_line()), new)
                patches.replace(new, "step", step)

    def _step_as(self, old: Any, made: Location | None, new: Any, *args: Any, **kwargs: Any) -> Any:
        if old.state is not new.state:
            self._location = made
        old.state, old.param_groups = new.state, new.param_groups
        self._in_use[id(old)] = old
        try:
            return old.step(*args, **kwargs)
        finally:
            self._in_use[id(old)] = new

    def on_step(self, optimizer: Any) -> None:
        if self._in_use.get(id(optimizer), optimizer) is not optimizer:
            self.clash = self.clash or users_line()


def _is_same(known: Any, value: Any) -> bool:
    if isinstance(known, weakref.ref):
        return known() is value
    return known is value or (type(known) in (int, float) and known == value)


def _edit(
    optimizer: optim.Optimizer,
    parameters: Sequence[Tensor],
    dropped: Sequence[tuple[int, str]],
    new: Sequence[tuple[int, str]],
    values: Sequence[Any],
) -> None:
    for (index, name), value in zip(new, values, strict=True):
        optimizer.state[parameters[index]][name] = value
    for index, name in dropped:
        slots = optimizer.state.get(parameters[index], {})
        slots.pop(name, None)
        if not slots:
            optimizer.state.pop(parameters[index], None)


class Flip(NamedTuple):
    after: int  # update
    training: bool
    line: str


class Flips(deque[Flip]):
    """The calls of `train()` and `eval()` that changed a mode, also before the recording."""

    def __init__(self) -> None:
        super().__init__(maxlen=_MOST_FLIPS)
        self._is_inside = False

    def on_train(self, after: int, original: Any, module: nn.Module, mode: bool = True) -> Any:
        if self._is_inside:
            return original(module, mode)
        if any(part.training != mode for part in module.modules()) and (where := users_line()):
            self.append(Flip(after, mode, where.line))
        self._is_inside = True
        try:
            return original(module, mode)
        finally:
            self._is_inside = False
