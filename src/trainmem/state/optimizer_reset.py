"""Fresh optimizer state. Zeros are not fresh for dampened SGD, NAdam, Rprop, ASGD or Adagrad."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trainmem.errors import InputError, warn
from trainmem.state.carriers import Key
from trainmem.state.compare import identical
from trainmem.state.optimizers import OptimizerAdapter, wrapped
from trainmem.state.values import SCALARS, copied, map_leaves

# Slots that do not start at zero: at a constant, or at the value of a hyperparameter.
_STARTS: dict[str, float | str] = {
    "mu_product": 1.0,
    "mu": 1.0,
    "eta": "lr",
    "step_size": "lr",
    "sum": "initial_accumulator_value",
}


def starts_empty(adapter: OptimizerAdapter) -> bool:
    """Is a new instance's state known to be empty, so that a reset only has to drop values?"""
    kind = type(adapter.optimizer)
    return kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Adagrad


def refresh(adapter: OptimizerAdapter, handed_over: Mapping[Key, Any]) -> None:
    """Give the live optimizer the state of a new instance, built at the current weights."""
    for inner in adapter.inner:
        refresh(inner, handed_over)
    if (slots := adapter.slots) is not None:
        slots.clear()
    if starts_empty(adapter):
        return
    arguments, defaulted = _constructor_arguments(adapter.optimizer)
    try:
        new = type(adapter.optimizer)(**arguments)
    except (TypeError, ValueError, AssertionError) as error:
        _require_no_attribute_state(adapter, handed_over, error)
        return
    if slots is not None:
        slots.update(new.state)
    _adopt(adapter, new, arguments, defaulted)


def _adopt(
    adapter: OptimizerAdapter, new: Any, arguments: Mapping[str, Any], defaulted: list[Any]
) -> None:
    """Take what a new instance keeps outside its slots, but none of its hyperparameters."""
    for name in adapter.attributes():
        if name not in vars(new):
            delattr(adapter.optimizer, name)
        elif not _is_guess(vars(new)[name], defaulted):
            vars(adapter.optimizer)[name] = vars(new)[name]
    # Some optimizers count their steps in the groups, beside the hyperparameters.
    for group, new_group in zip(adapter.groups, new.param_groups, strict=False):
        for field in new_group.keys() - arguments.keys() - {"params", "lr"}:
            if not _is_guess(new_group[field], defaulted):
                group[field] = new_group[field]


def _constructor_arguments(optimizer: Any) -> tuple[dict[str, Any], list[Any]]:
    """The arguments that can be read off the optimizer, and the defaults of those that cannot."""
    first, *others = inspect.signature(type(optimizer)).parameters.values()
    known = {
        **{name.lstrip("_"): value for name, value in vars(optimizer).items()},
        **getattr(optimizer, "defaults", {}),
    }
    arguments = {other.name: known[other.name] for other in others if other.name in known}
    defaulted = [other.default for other in others if other.name not in known]
    if any(other.kind is other.VAR_KEYWORD for other in others):
        arguments = {**getattr(optimizer, "defaults", {}), **arguments}
    inner = list(wrapped(optimizer).values())
    if inner and first.name != "params":
        return {**arguments, first.name: inner[0]}, defaulted
    groups = [
        {field: value for field, value in group.items() if field in (*arguments, "params", "lr")}
        for group in optimizer.param_groups
    ]
    return {**arguments, first.name: groups}, defaulted


def _is_guess(value: Any, defaulted: Iterable[Any]) -> bool:
    """A default that stood in for an unknown argument must not replace the user's choice."""
    return isinstance(value, SCALARS) and any(
        type(value) is type(default) and value == default for default in defaulted
    )


def _require_no_attribute_state(
    adapter: OptimizerAdapter, handed_over: Mapping[Key, Any], error: Exception
) -> None:
    for key, value in adapter.read().items():
        own_attribute = key.owner == adapter.owner and not key.name
        if own_attribute and not identical(value, handed_over.get(key)):
            raise InputError(
                f"Cannot reset {type(adapter.optimizer).__name__}: it keeps state in "
                f"{key.slot!r}, and a new instance could not be built ({error}); store each "
                "constructor argument under its own name, or leave out the 'reset' condition."
            )


def slot_at_start(key: Key, value: Any, adapter: OptimizerAdapter) -> Any:
    """What one slot holds before the first step. Fused kernels need it to stay present."""
    start = _STARTS.get(key.slot, 0.0)
    if isinstance(start, str):
        parameter = adapter.parameters.get(key.name)
        groups = (g for g in adapter.groups if any(p is parameter for p in g["params"]))
        start = float(next(groups, {}).get(start, 0.0))

    def filled(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return copied(leaf).fill_(start)
        return type(leaf)(start) if isinstance(leaf, int | float) else leaf

    return map_leaves(filled, value)


def warn_if_unbalanced(reset: set[str], present: set[str]) -> None:
    """Adam divides by its second moment, and corrects that moment's bias by `step`."""
    if "exp_avg_sq" in reset and (kept := sorted({"exp_avg", "step"} & present - reset)):
        warn(
            f"Resetting exp_avg_sq while keeping {' and '.join(kept)} inflates the next updates, "
            "by up to 6.6 times for step and by orders of magnitude for exp_avg; reset them too."
        )
