"""What a torch function does to its arguments, as far as its name tells."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmem.measure.tapes.calls import Kind
from trainmem.state.values import tensors

# A tensor's values go to Python through these, where no tape can follow them.
ESCAPES = frozenset(
    {
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__bool__", "__float__"),
        *("__int__", "__complex__", "__index__", "__contains__", "__array__", "__dlpack__"),
    }
)
SIZES = frozenset({"size", "numel", "nelement", "__len__", "shape"})
COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single"),
    *("broadcast", "reduce", "reduce_scatter_tensor"),
)
# The size of their result depends on the values of their arguments.
_SELECTIONS = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"})
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})
_NO_COMPUTATION = frozenset(
    {"detach", "requires_grad_", "dim", "element_size", "data_ptr", "stride", "__hash__", *SIZES}
)


def name_of(function: Any) -> str:
    """A property's getter goes by the property's name, and its setter by that and "="."""
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        attribute = getattr(owner, "__name__", None) or getattr(owner.fget, "__name__", "")
        return attribute if name == "__get__" else f"{attribute}="
    return str(name)


def kind_of(name: str) -> Kind:
    if name == "backward":
        return "backward"
    return "effect" if name in ("register_hook", "retain_grad") else "op"


def written(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that it changes in place."""
    if name in COLLECTIVES:
        return tensors((args, kwargs))
    if name in ("batch_norm", "instance_norm"):  # their running statistics
        return tensors(args[1:3]) if kwargs.get("training", True) else []
    underscored = name.endswith("_") and not name.endswith("__")
    if underscored or name.endswith("=") or name in _IN_PLACE or kwargs.get("inplace"):
        return tensors(args[:1] or kwargs.get("tensor"))
    return tensors(kwargs.get("out"))


def selects(name: str, args: Sequence[Any], learned: Sequence[Tensor]) -> bool:
    """Do the learned tensors among its arguments decide the size of its result?"""
    if name == "__getitem__":
        masks = {id(index) for index in tensors(args[1]) if index.dtype is torch.bool}
        return any(id(tensor) in masks for tensor in learned)
    return bool(learned) and (name in _SELECTIONS or (name == "where" and len(args) == 1))


def may_train(name: str, function: Any, inputs: Sequence[Tensor]) -> bool:
    """Could it be the first call of a forward pass that uses weights outside any module?"""
    is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
    if (
        is_property
        or name.startswith("is_")
        or name in _NO_COMPUTATION
        or not torch.is_grad_enabled()
    ):
        return False
    return any(tensor.requires_grad and tensor.is_leaf for tensor in inputs)
