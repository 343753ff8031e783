"""Find the tensors in a value of any type, as a module may take or return one."""

from types import ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainmem.state.values import SCALARS, fields_of, leaves, local

_DEEPEST = 3  # objects inside objects; a key-value cache has two
_SAMPLED = 256  # values of one tensor


def held_tensors(value: Any, depth: int = _DEEPEST) -> list[Tensor]:
    """In an order that depends on the value's structure alone."""
    if isinstance(value, Tensor):
        return [value]
    held = []
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            held.append(leaf)
        elif type(leaf) is slice:
            held += held_tensors((leaf.start, leaf.stop, leaf.step), 0)
        elif depth and not (isinstance(leaf, (*SCALARS, Optimizer, ModuleType)) or _acts(leaf)):
            held += held_tensors(fields_of(leaf), depth - 1)
    return held


def _acts(value: Any) -> bool:
    """A module, a function or an optimizer's wrapper is no container of data."""
    return callable(value) or hasattr(type(value), "step")


def sample_of(tensor: Tensor) -> Tensor:
    """Some evenly spread values, on the tensor's device."""
    flat = local(tensor).detach().to_dense().reshape(-1)
    return flat[:: 1 + len(flat) // _SAMPLED | 1].clone()
