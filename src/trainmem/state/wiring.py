"""Adapters for what is not a value: ties, modes, and which tensors an optimizer holds."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainmem.state.carriers import WIRING, Key
from trainmem.state.optimizers import held_parameters

STRAY = "a tensor that no model uses"


class ModuleWiring:
    def __init__(self, module: nn.Module, owner: str) -> None:
        self.module, self.owner = module, owner

    def read(self) -> dict[Key, Any]:
        values: dict[Key, Any] = {}
        first: dict[int, str] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            values[Key(WIRING, self.owner, name, "requires_grad")] = parameter.requires_grad
            if (source := first.setdefault(id(parameter), name)) != name:
                values[Key(WIRING, self.owner, name, "tied_to")] = source
        for name, child in self.module.named_modules():
            values[Key("other", self.owner, name, "training")] = child.training
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        for key, value in values.items():
            if key.slot == "training":
                self.module.get_submodule(key.name).training = value
            elif key.slot == "requires_grad":
                self.module.get_parameter(key.name).requires_grad = value
            else:
                parent, _, name = key.name.rpartition(".")
                setattr(self.module.get_submodule(parent), name, self.module.get_parameter(value))


class OptimizerWiring:
    """The parameter at each place of each group. One that no module has is its own weight."""

    def __init__(
        self, optimizer: Any, owner: str, parameters: Mapping[str, Tensor], loose: list[int]
    ) -> None:
        self.optimizer, self.owner, self.parameters = optimizer, owner, parameters
        held = held_parameters(optimizer)
        self.loose = {f"params[{index}]": held[index] for index in loose if index < len(held)}

    def read(self) -> dict[Key, Any]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        names.update((id(parameter), name) for name, parameter in self.loose.items())
        values: dict[Key, Any] = {}
        for index, group in enumerate(self.optimizer.param_groups):
            held = [names.get(id(parameter), STRAY) for parameter in group["params"]]
            values[Key(WIRING, self.owner, f"param_groups[{index}]", "params")] = held
        for name, parameter in self.loose.items():
            values[Key("weights", self.owner, name)] = parameter.detach()
        return values

    def write(self, values: Mapping[Key, Any]) -> None:
        known = {**self.parameters, **self.loose}
        wanted = [names for key, names in values.items() if key.carrier == WIRING]
        groups, state = self.optimizer.param_groups, getattr(self.optimizer, "state", {})
        groups += [{**groups[-1], "params": []} for _ in wanted[len(groups) :]]
        moved = []
        for group, names in zip(groups, wanted, strict=False):
            if STRAY not in names:
                new = [known[name] for name in names]
                pairs = zip(group["params"], new, strict=False)
                moved += [(p, state.pop(old)) for old, p in pairs if old in state and old is not p]
                group["params"][:] = new
        state.update(moved)
        for name, parameter in self.loose.items():
            parameter.data.copy_(values[Key("weights", self.owner, name)])
