"""Step an optimizer on made-up gradients, to see what it writes and how it moves the weights."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from trainmem.state.optimizers import held_parameters, nested, with_modes
from trainmem.state.rng import global_generators, reseed

STEPS = 7  # past Lookahead's usual period of 5 or 6

Name = tuple[str, str]  # ("schedule", a field of the groups) or ("optimizer", an attribute)


def take_steps(optimizer: Any, after_each: Callable[[], None] = lambda: None) -> None:
    """The caller restores the weights, the gradients and the global generators."""
    trained = [parameter for parameter in held_parameters(optimizer) if parameter.requires_grad]
    takes_closure = "closure" in inspect.signature(type(optimizer).step).parameters
    second_order = getattr(optimizer, "is_second_order", False)  # timm's convention

    def closure(seed: int) -> Tensor:
        reseed(global_generators().values(), seed)
        loss = 0.0
        with torch.set_grad_enabled(second_order):
            for parameter in trained:
                parameter.grad = gradient = (parameter - torch.randn_like(parameter)) / 16
                loss += 8 * float(gradient.detach().norm()) ** 2
        return torch.as_tensor(loss)

    for layer in with_modes(optimizer):
        layer.train()
    with _without_step_hooks(optimizer):
        for step in range(STEPS):
            closure(step)
            optimizer.step(**{"closure": lambda step=step: closure(step)} if takes_closure else {})
            after_each()


@contextmanager
def _without_step_hooks(optimizer: Any) -> Iterator[None]:
    """The user's hooks belong to the training loop, and a new instance does not have them."""
    with ExitStack() as stack:
        for layer in nested(optimizer):
            for name in {"_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"} & {
                *vars(layer)
            }:
                stack.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, {})
        yield


def assigned_by_steps(new: Any) -> set[Name]:
    """What steps assign to, also if its value stays the same. `new` is of no use afterwards."""
    assigned: set[Name] = set()

    class Group(dict[str, Any]):
        def __setitem__(self, field: str, value: Any) -> None:
            assigned.add(("schedule", field))
            super().__setitem__(field, value)

    def assign(self: Any, name: str, value: Any) -> None:
        assigned.add(("optimizer", name))
        object.__setattr__(self, name, value)

    groups = {id(g): Group(g) for layer in nested(new) for g in layer.param_groups}
    for layer in nested(new):
        layer.param_groups[:] = [groups.get(id(group), group) for group in layer.param_groups]
        layer.__class__ = type(type(layer).__name__, (type(layer),), {"__setattr__": assign})
    take_steps(new)
    return assigned
