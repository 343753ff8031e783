"""Group a run's state under the names that a record logs a checksum for: "carrier:owner"."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from trainmem.records.ranks import distributing, is_bookkeeping
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checkpoints.names import plain_name
from trainmem.state.checksums import combined
from trainmem.state.inventory import Inventory, numbered
from trainmem.state.optimizers import held_parameters, innermost
from trainmem.state.rng import global_generators
from trainmem.state.sampling import sample

# Reading memory is most of the cost. What a sample of these misses shows in the next weights.
_SAMPLED = ("optimizer", "gradients")


class Grouping:
    """A name that format 1 has keeps its values and their order, so that the two compare."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._structure: list[Any] = []

    def read(self) -> dict[str, Any]:
        if (structure := _structure(self._inventory)) != self._structure:
            self._structure = structure
            self._list_adapters()
        groups: dict[str, Any] = defaultdict(dict, {name: {} for name in self._optimizers})
        attributes: dict[str, list[Any]] = defaultdict(list)
        for adapter in self._adapters:
            for key, value in adapter.read().items():
                name, label = self._places.get(key) or self._place(key)
                if key.slot == "attributes":
                    attributes[name] += value.items()
                elif name:
                    is_sampled = key.carrier in _SAMPLED and isinstance(value, Tensor)
                    groups[name][label] = sample(value) if is_sampled else value
        for name, pairs in attributes.items():
            groups[f"{name}.attributes"], groups[f"{name}.settings"] = _split(pairs)
        return {**groups, **self._wiring}

    def _list_adapters(self) -> None:
        inventory = self._inventory
        self._adapters, self._wrappers = inventory.all_adapters, distributing(inventory.optimizers)
        self._places: dict[Key, tuple[str, str]] = {}
        self._taken: set[tuple[str, str]] = set()
        names, named = inventory.parameter_names, dict(numbered("optimizer", inventory.optimizers))
        self._wiring = {
            f"{WIRING}:{owner}": [
                names.get(id(parameter)) for parameter in held_parameters(optimizer)
            ]
            for owner, optimizer in named.items()
        }
        # These are logged even while they have no state.
        self._optimizers = [f"optimizer:{owner}" for owner in named if owner not in self._wrappers]

    def _place(self, key: Key) -> tuple[str, str]:
        """The group of a value, or none, and its label there, which no wrapper's prefix changes."""
        name = "" if is_bookkeeping(key, self._wrappers) else f"{key.carrier}:{key.owner}"
        name += ".initial_lr" if key.slot == "initial_lr" else ""
        place = name, f"{plain_name(key.name)}:{key.slot}"
        while place in self._taken:
            place = name, f"{place[1]}'"
        self._taken.add(place)
        self._places[key] = place
        return place


def _structure(inventory: Inventory) -> list[Any]:
    """It changes when an object is added or replaced, and is far cheaper than new adapters."""
    parts: list[Any] = list(global_generators())
    modules: list[Any] = list(inventory.modules.values())
    seen = {id(None)}
    while modules:
        if id(module := modules.pop()) not in seen:
            seen.add(id(module))
            modules += module._modules.values()
            parts += (*module._modules, *module._parameters, *module._buffers)
            parts += map(id, (module, *vars(module).values(), *module._parameters.values()))
    for optimizer in inventory.optimizers:
        for layer in (optimizer, *innermost(optimizer)):
            parts += map(id, (layer, *held_parameters(layer)))
    return parts + [id(helper) for _, _, helper in inventory.helpers]


def _split(attributes: list[tuple[str, Any]]) -> tuple[list[Any], str]:
    """A module's tensors, counters and mode; and the rest, which may be timers and paths."""
    counters, held, rest = [], [], []
    for pair in attributes:
        kind = type(pair[1])
        if kind is int or pair[0] == "training":
            counters.append(pair)
        elif kind in (bool, float, str) or not _has_tensor(pair[1]):
            rest.append(pair)
        else:
            held.append(pair)
    return [combined(counters), held], combined(rest)


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if type(value) is tuple else isinstance(value, Tensor)
