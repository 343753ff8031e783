"""Follow one slot of an optimizer by itself: beside each real step, take one that is undone.

A *shadow* has the real weights, gradients and other slots, and only its own value of one slot.
So what it changes in the update is that slot's memory, and nothing else's.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainmem.errors import InputError
from trainmem.learner.learner import needs_closure
from trainmem.state.optimizers import before_each_step, held_parameters, is_stock
from trainmem.state.values import copied, local

DISTURBANCES = {"small": 1.1, "large": 30.0}  # factors on the one slot, after the first update


class UndoneStep(NamedTuple):
    updates: dict[Tensor, Tensor]  # by parameter
    slots: dict[Tensor, dict[str, Any]]


@dataclass
class Shadow:
    slot: str
    values: dict[Tensor, Tensor] = field(default_factory=dict)  # by parameter
    # Squared norms at the last reading: of the difference in the slot, and of that in the update.
    trace: dict[Tensor, float] = field(default_factory=dict)
    effect: dict[Tensor, float] = field(default_factory=dict)


class Shadows:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        if any(map(needs_closure, optimizers)):
            raise InputError("An optimizer that evaluates the loss itself cannot be split by part.")
        self.followed: dict[tuple[str, str], Shadow] = {}
        self.is_reading = False
        self.update: dict[Tensor, float] = {}  # squared norms of the real one, at the last reading
        self._optimizers = optimizers
        self._disturbed: set[int] = set()  # the ids of optimizers
        self._is_inside = False

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(before_each_step(optimizer, self._before_step))
            yield

    def _before_step(self, optimizer: Any) -> None:
        if self._is_inside:
            return
        self._is_inside = True
        try:
            if id(optimizer) in self._disturbed:
                self._follow(optimizer)
            else:
                self._disturb(optimizer)
        finally:
            self._is_inside = False

    def _disturb(self, optimizer: Any) -> None:
        self._disturbed.add(id(optimizer))
        for parameter, slots in _undone_step(optimizer).slots.items():
            for (name, value), disturbance in product(slots.items(), DISTURBANCES):
                if name != "step" and torch.is_tensor(value) and value.shape == parameter.shape:
                    shadow = self.followed.setdefault((name, disturbance), Shadow(name))
                    shadow.values[parameter] = value * DISTURBANCES[disturbance]

    def _follow(self, optimizer: Any) -> None:
        real = _undone_step(optimizer) if self.is_reading else None
        if real:
            self.update |= {parameter: _square(step) for parameter, step in real.updates.items()}
        for shadow in self.followed.values():
            step = _undone_step(optimizer, slot=shadow.slot, values=shadow.values)
            for parameter in (parameter for parameter in step.slots if parameter in shadow.values):
                value = shadow.values[parameter] = step.slots[parameter][shadow.slot]
                if real:
                    shadow.trace[parameter] = _square(value - real.slots[parameter][shadow.slot])
                    change = step.updates[parameter] - real.updates[parameter]
                    shadow.effect[parameter] = _square(change)


def _square(values: Tensor) -> float:
    return float(local(values).double().square().sum())


@torch.no_grad()
def _undone_step(
    optimizer: Any,
    *,
    slot: str = "",
    values: Mapping[Tensor, Tensor] | None = None,
) -> UndoneStep:
    parameters = [p for p in held_parameters(optimizer) if p.grad is not None]
    before = [(p, p.detach().clone(), p.grad, optimizer.state.get(p)) for p in parameters]
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    try:
        for parameter, _, gradient, slots in before:
            parameter.grad = copied(gradient)  # a step may change it
            optimizer.state[parameter] = copied(slots or {})
            if values and parameter in values:
                optimizer.state[parameter][slot] = values[parameter]
        if is_stock(optimizer):
            # Then no schedule shrinks the update, and the weights' rounding does not hide it.
            for group, _ in groups:
                group["lr"] = group["lr"] * 0 + 1
        type(optimizer).step(optimizer)
        updates = {parameter: parameter - weight for parameter, weight, *_ in before}
        return UndoneStep(updates, {p: optimizer.state[p] for p in parameters})
    finally:
        for parameter, weight, gradient, slots in before:
            parameter.copy_(weight)
            parameter.grad = gradient
            optimizer.state.pop(parameter, None)
            if slots is not None:
                optimizer.state[parameter] = slots
        for group, fields in groups:
            group.update(fields)
