"""The state of an optimizer: slots by parameter name, hyperparameters, a wrapper's attributes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from trainmem.state.carriers import Key
from trainmem.state.in_place import Originals, laid_out_like, overwritten
from trainmem.state.values import is_data, map_leaves

FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf", "sum")
_NOT_STATE = frozenset({"defaults", "param_groups", "state", "_params"})
# Bookkeeping of torch.optim, of its schedulers and of GradScaler.
_TORCH_OWN = ("_optimizer_", "_opt_called", "_zero_grad_", "_warned_", "_numel_cache", "_need_dev")


def is_optimizer(candidate: Any) -> bool:
    """True for wrappers too, which need not inherit from `torch.optim.Optimizer`."""
    steps = callable(getattr(candidate, "step", None)) and not isinstance(candidate, type)
    return steps and isinstance(getattr(candidate, "param_groups", None), list)


def wrapped(optimizer: Any) -> dict[str, Any]:
    """The optimizers directly inside a wrapper, by attribute."""
    return {name: value for name, value in vars(optimizer).items() if is_optimizer(value)}


def innermost(optimizer: Any) -> list[Any]:
    inner = wrapped(optimizer).values()
    return [core for layer in inner for core in innermost(layer)] or [optimizer]


def nested(optimizer: Any) -> list[Any]:
    """The optimizer and all that it wraps, outermost first."""
    return [optimizer, *(layer for inner in wrapped(optimizer).values() for layer in nested(inner))]


def with_modes(optimizer: Any) -> list[Any]:
    """Schedule-free optimizers put other weights in the model for `eval()` than for `train()`."""
    if hasattr(optimizer, "eval") and hasattr(optimizer, "train"):
        return [optimizer]
    return [layer for inner in wrapped(optimizer).values() for layer in with_modes(inner)]


def before_each_step(
    optimizer: Any, function: Callable[[Any], None]
) -> AbstractContextManager[Any]:
    """Until the block ends, call it once the gradients are there, which may be in a closure."""

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            return function(optimizer)

        def followed_closure() -> Any:
            loss = closure()
            function(optimizer)
            return loss

        return args[:1], {"closure": followed_closure}

    return optimizer.register_step_pre_hook(before_step)


def is_stock(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def held_parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step_count(optimizer: Any) -> int | None:
    """The most steps that it has counted for any parameter, if it counts them."""
    states = getattr(optimizer, "state", {}).values()
    steps = [state["step"] for state in states if isinstance(state, dict) and "step" in state]
    return max(map(int, steps), default=None)


class Constructor(NamedTuple):
    first: str  # the name of the first argument
    named: dict[str, Any]  # the other arguments, with their defaults
    takes_more: bool  # has it **kwargs?


@lru_cache(maxsize=256)
def constructor_of(kind: Any) -> Constructor:
    arguments = list(inspect.signature(kind.__init__).parameters.values())[1:]
    names = [a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    first = arguments[0].name if arguments and arguments[0].name in names else "params"
    named = {a.name: a.default for a in arguments[1:] if a.name in names}
    return Constructor(first, named, any(a.kind is a.VAR_KEYWORD for a in arguments))


def argument_names(optimizer: Any) -> set[str]:
    """Of the constructors of the optimizer, of its base classes and of those that it wraps."""
    kinds = {kind for layer in nested(optimizer) for kind in type(layer).__mro__[:-1]}
    return {name for kind in kinds for name in constructor_of(kind).named}


def is_hyperparameter(optimizer: Any, field: str) -> bool:
    """Is this field of a parameter group set from outside? If not, it is the optimizer's state.

    Torch's own optimizers keep no state in their groups. Others do, such as a step count.
    """
    kind: Any = type(optimizer)
    if kind.__module__.startswith("torch.") or field == "lr" or field.endswith("_lr"):
        return True
    if field.lstrip("_") in argument_names(optimizer):
        return True
    # What comes in through **kwargs shows only in the defaults, where some also start their count.
    in_defaults = field in getattr(optimizer, "defaults", {})
    return constructor_of(kind).takes_more and in_defaults and field != "step"


class _Reference:
    """Stands for a parameter inside a copied value, which must go on pointing at the live one."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def __call__(self) -> Tensor:
        return self._parameter

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and other() is self()


class OptimizerAdapter:
    """Assigns into `optimizer.state`: `load_state_dict` casts, aliases and matches by position.

    `names` maps the id of a parameter to its name. Others are named by their position.
    `released` are parameters that it steps, though its groups do not hold them now.
    """

    def __init__(
        self, optimizer: Any, owner: str, names: Mapping[int, str], released: Sequence[Tensor] = ()
    ) -> None:
        self.optimizer, self.owner = optimizer, owner
        self.inner = [
            OptimizerAdapter(inner, f"{owner}.{attribute}", names)
            for attribute, inner in wrapped(optimizer).items()
        ]
        self.parameters = {
            names.get(id(parameter), f"params[{index}]"): parameter
            for index, parameter in enumerate([*held_parameters(optimizer), *released])
        }
        self._held = {id(parameter) for parameter in self.parameters.values()}
        self._originals = Originals(self.read)

    def _own(self, value: Any) -> bool:
        """Wrappers often alias the inner optimizer's state and groups, which it holds itself."""
        inner = (adapter.optimizer for adapter in self.inner)
        return not any(value is i.param_groups or value is getattr(i, "state", None) for i in inner)

    @property
    def slots(self) -> dict[Any, Any] | None:
        state = getattr(self.optimizer, "state", None)
        return state if isinstance(state, dict) and self._own(state) else None

    @property
    def groups(self) -> list[dict[str, Any]]:
        inner = {id(group) for adapter in self.inner for group in adapter.optimizer.param_groups}
        return [group for group in self.optimizer.param_groups if id(group) not in inner]

    def attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.optimizer).items()
            if name not in _NOT_STATE
            and not name.startswith(_TORCH_OWN)
            and self._own(value)
            and is_data(value)
        }

    def read(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        slots = self.slots or {}
        for name, parameter in self.parameters.items():
            for slot, value in slots.get(parameter, {}).items():  # indexing would add an entry
                values[Key("optimizer", self.owner, name, slot)] = value
        if unbound := {key: value for key, value in slots.items() if id(key) not in self._held}:
            values[Key("optimizer", self.owner, slot="state")] = unbound
        for name, value in self.attributes().items():
            values[Key("optimizer", self.owner, slot=name)] = map_leaves(self._referenced, value)
        for index, group in enumerate(self.groups):
            for field in group_fields(group):
                values[Key("schedule", self.owner, f"param_groups[{index}]", field)] = group[field]
        for adapter in self.inner:
            values.update(adapter.read())
        return values

    def _referenced(self, leaf: Any) -> Any:
        return _Reference(leaf) if id(leaf) in self._held else leaf

    def placed(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        """This optimizer's slots among `values`, which come from a file, each beside its parameter.

        That is where the optimizer's own load puts them. Fused kernels also need its strides.
        """
        groups = {id(p): group for group in self.optimizer.param_groups for p in group["params"]}
        placed = {}
        for key, value in values.items():
            if key[:2] == ("optimizer", self.owner) and key.name in self.parameters:
                parameter = self.parameters[key.name]
                on_device = any(map(groups.get(id(parameter), {}).get, ("fused", "capturable")))
                if key.slot != "step" or on_device:
                    placed[key] = map_leaves(partial(_beside, parameter), value)
        for inner in self.inner:
            placed |= inner.placed(values)
        return placed

    def write(self, values: Mapping[Key, Any]) -> None:
        held = list(self.parameters.values())
        self._originals.begin([*held, *(p.grad for p in held if p.grad is not None)])
        entries: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            if key.owner == self.owner and key.carrier in ("optimizer", "schedule"):
                if key.carrier == "optimizer":
                    value = self._originals.restored(key, value)
                entries.setdefault(key.name, {})[key.slot] = value
        attributes = entries.get("", {})
        if (slots := self.slots) is not None:
            slots.clear()
            slots.update(attributes.pop("state", {}))
            slots.update((p, entries[n]) for n, p in self.parameters.items() if n in entries)
        self._write_attributes(attributes)
        for index, group in enumerate(self.groups):
            _write_group(group, entries.get(f"param_groups[{index}]", {}))
        for adapter in self.inner:
            adapter.write(values)

    def _write_attributes(self, attributes: Mapping[str, Any]) -> None:
        live = vars(self.optimizer)
        for name in self.attributes().keys() - attributes.keys():
            del live[name]
        for name, value in attributes.items():
            live[name] = map_leaves(lambda x: x() if isinstance(x, _Reference) else x, value)


def _beside(parameter: Tensor, leaf: Any) -> Any:
    return laid_out_like(parameter, leaf) if isinstance(leaf, Tensor) else leaf


def group_fields(group: Mapping[str, Any]) -> list[str]:
    return [field for field in group if field not in ("params", "param_names")]


def _write_group(group: dict[str, Any], fields: Mapping[str, Any]) -> None:
    for field in group_fields(group):
        if field not in fields:
            del group[field]
    for field, value in fields.items():
        if field not in group or group[field] is not value:
            group[field] = overwritten(group.get(field), value)
