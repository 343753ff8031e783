"""The state of a module: weights, gradients, buffers and plain attributes."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from trainmem.state.carriers import WIRING, Key
from trainmem.state.in_place import Originals, write_into
from trainmem.state.values import SCALARS, copied

_TORCH_OWN = frozenset(vars(nn.Module())) - {"training"}


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """By name. A module's own `parameters` may leave some out, and is the user's code."""
    return dict(nn.Module.named_parameters(module))


class ModuleTensors:
    """Reads the tensors that `ModuleAdapter` does, but calls none of the module's own methods."""

    def __init__(self, module: nn.Module, owner: str) -> None:
        self._module = module
        self._owner = owner

    def read(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        for name, parameter in parameters_of(self._module).items():
            values[Key("weights", self._owner, name)] = parameter
            if parameter.is_leaf and parameter.grad is not None:
                values[Key("gradients", self._owner, name, "grad")] = parameter.grad
        for prefix, child in self._module.named_modules():
            for name, buffer in child._buffers.items():
                values[Key("buffers", self._owner, f"{prefix}.{name}".lstrip("."))] = buffer
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        raise NotImplementedError("A real job is only read.")


class ModuleAdapter:
    """Walks the module itself: `state_dict` omits `.grad` and non-persistent buffers.

    `keep` says which parameters belong to the state. With `carrier`, as for an averaged
    model, every value goes under that one carrier. What it shares with `without` is left out.
    """

    def __init__(
        self,
        module: nn.Module,
        owner: str,
        *,
        carrier: str | None = None,
        keep: Callable[[Tensor], bool] = lambda parameter: True,
        without: nn.Module | None = None,
    ) -> None:
        def key(usual: str, name: str, slot: str = "") -> Key:
            return Key(carrier or usual, owner, name, slot)

        shared = (
            set() if without is None else {*map(id, (*without.modules(), *without.parameters()))}
        )
        children = [
            (name, child) for name, child in module.named_modules() if id(child) not in shared
        ]
        self._all = list(module.parameters())
        self._trainable = Key(WIRING, owner, slot="requires_grad")
        self._parameters = [
            (key("weights", name), key("gradients", name, "grad"), parameter)
            for name, parameter in module.named_parameters()
            if keep(parameter) and id(parameter) not in shared
        ]
        self._buffers = [
            (key("buffers", f"{prefix}.{name}".lstrip(".")), child, name)
            for prefix, child in children
            for name in child._buffers
        ]
        self._attributes = [
            (key("other", prefix, "attributes"), child) for prefix, child in children
        ]
        self._extra = [
            (key("other", prefix, "extra_state"), child)
            for prefix, child in children
            if type(child).get_extra_state is not nn.Module.get_extra_state
        ]
        self._originals = Originals(self.read)

    def read(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {self._trainable: tuple(p.requires_grad for p in self._all)}
        for weight, gradient, parameter in self._parameters:
            values[weight] = parameter.detach()
            if parameter.grad is not None:
                values[gradient] = parameter.grad
        values.update((key, child._buffers[name]) for key, child, name in self._buffers)
        values.update((key, _attributes(child)) for key, child in self._attributes)
        values.update((key, child.get_extra_state()) for key, child in self._extra)
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        for parameter, trainable in zip(self._all, values[self._trainable], strict=True):
            parameter.requires_grad = trainable
        self._originals.begin(self._all)
        restored = self._originals.restored
        for weight, gradient, parameter in self._parameters:
            write_into(parameter, values[weight])
            parameter.grad = restored(gradient, values[gradient]) if gradient in values else None
        for key, child, name in self._buffers:
            child._buffers[name] = restored(key, values[key])
        for key, child in self._attributes:
            _write_attributes(child, restored(key, values[key]))
        for key, child in self._extra:
            child.set_extra_state(copied(values[key]))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """The mode, counters, flags and plain tensors, such as a recurrent layer's last state.

    Lists and dicts are left out: the caller may share them with other code.
    """
    return {n: value for n, value in vars(module).items() if n not in _TORCH_OWN and _plain(value)}


def _plain(value: Any) -> bool:
    if isinstance(value, SCALARS):
        return True
    if isinstance(value, Tensor):
        return not value.requires_grad  # else it is a view or a function of the weights
    return type(value) is tuple and all(map(_plain, value))


def _write_attributes(module: nn.Module, values: Mapping[str, Any]) -> None:
    live = vars(module)
    for name in live.keys() - values.keys() - _TORCH_OWN:
        if _plain(live[name]):
            del live[name]
    live.update(values)
