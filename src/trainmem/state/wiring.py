"""Adapters for what is not a value: ties, modes, and which tensors an optimizer holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainmem.state.carriers import WIRING, Key
from trainmem.state.in_place import address, write_into
from trainmem.state.optimizers import held_parameters, wrapped

STRAY = "a tensor that no model uses"


class ModuleWiring:
    def __init__(self, module: nn.Module, owner: str) -> None:
        self.module, self.owner = module, owner

    def read(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        first: dict[int, str] = {}
        memory: dict[int, str] = {}
        for name, parameter in nn.Module.named_parameters(self.module, remove_duplicate=False):
            values[Key(WIRING, self.owner, name, "requires_grad")] = parameter.requires_grad
            if (source := first.setdefault(id(parameter), name)) != name:
                values[Key(WIRING, self.owner, name, "tied_to")] = source
            elif (source := memory.setdefault(address(parameter), name)) != name:
                values[Key(WIRING, self.owner, name, "shares_memory_with")] = source
        for name, child in self.module.named_modules():
            values[Key("other", self.owner, name, "training")] = child.training
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        get = self.module.get_parameter
        for key in self.read().keys() - values.keys():
            if key.slot == "tied_to":
                self._assign(key.name, nn.Parameter(get(key.name).detach().clone()))
            elif key.slot == "shares_memory_with":
                get(key.name).data = get(key.name).data.clone()
        for key, value in values.items():
            if key.slot == "training":
                self.module.get_submodule(key.name).training = value
            elif key.slot == "requires_grad":
                get(key.name).requires_grad = value
            elif key.slot == "tied_to":
                self._assign(key.name, get(value))
            elif address(get(key.name)) != address(get(value)):
                get(key.name).data = get(value).data

    def _assign(self, path: str, parameter: nn.Parameter) -> None:
        parent, _, name = path.rpartition(".")
        setattr(self.module.get_submodule(parent), name, parameter)


class OptimizerWiring:
    """The parameter at each place of each group. One that no module has is its own weight."""

    def __init__(
        self,
        optimizer: Any,
        owner: str,
        parameters: Mapping[str, Tensor],
        loose: list[int],
        released: Sequence[Tensor] = (),
    ) -> None:
        self.optimizer, self.owner, self.parameters = optimizer, owner, parameters
        self._shared = Key(WIRING, owner, "param_groups", "shared_with")
        held = held_parameters(optimizer)
        self.loose = {f"params[{index}]": held[index] for index in loose if index < len(held)}
        self.loose |= {f"params[{at}]": tensor for at, tensor in enumerate(released, len(held))}

    def read(self) -> dict[Key, Any]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        names.update((id(parameter), name) for name, parameter in self.loose.items())
        values: dict[Key, Any] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            held = [names.get(id(parameter), STRAY) for parameter in group["params"]]
            values[Key(WIRING, self.owner, f"param_groups[{index}]", "params")] = held
        for name, inner in wrapped(self.optimizer).items():
            # A load replaces the inner one's groups, and a scheduler goes on writing to the old.
            pairs = zip(self.optimizer.param_groups, inner.param_groups, strict=False)
            if any(held is expected for held, expected in pairs):
                values[self._shared] = name
        for name, parameter in self.loose.items():
            values[Key("weights", self.owner, name)] = parameter.detach()
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        known = {**self.parameters, **self.loose}
        wanted = [names for key, names in values.items() if key.slot == "params"]
        if self._shared in values and self._shared not in self.read():
            self.optimizer.param_groups = getattr(self.optimizer, values[self._shared]).param_groups
        groups, state = self.optimizer.param_groups, getattr(self.optimizer, "state", {})
        groups += [{**groups[-1], "params": []} for _ in wanted[len(groups) :]]
        moved = []
        for group, names in zip(groups, wanted, strict=False):
            if STRAY not in names:
                new = [known[name] for name in names]
                kept = set(map(id, new))
                pairs = zip(group["params"], new, strict=False)
                replaced = [(old, p) for old, p in pairs if id(old) not in kept and p not in state]
                moved += [(p, state.pop(old)) for old, p in replaced if old in state]
                for old in group["params"]:
                    if id(old) not in kept:
                        state.pop(old, None)
                group["params"][:] = new
        state.update(moved)
        for name, parameter in self.loose.items():
            write_into(parameter, values[Key("weights", self.owner, name)])
