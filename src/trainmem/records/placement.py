"""Put the tensors of a saved state where the live objects have theirs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainmem.state.carriers import Key
from trainmem.state.checkpoints.sharding import Meshes
from trainmem.state.in_place import laid_out_like
from trainmem.state.inventory import Inventory
from trainmem.state.optimizers import OptimizerAdapter
from trainmem.state.values import tensors


class Placement:
    """`live` is the present state, with the frozen weights."""

    def __init__(self, inventory: Inventory, live: Mapping[Key, Any]) -> None:
        self._inventory, self._live = inventory, live
        weights = [value for key, value in live.items() if key.carrier == "weights"]
        self._devices = list(dict.fromkeys(weight.device for weight in weights))
        self._helpers = {owner for _, owner, _ in inventory.helpers}
        self._meshes = Meshes(tensors(list(live.values())))

    def on_reading(self, key: Key, tensor: Tensor, saved_from: str, sharding: Any) -> Tensor:
        if sharding is not None:
            return self._meshes.rebuilt(tensor, sharding)
        is_slot = key.carrier == "optimizer" and key.name and key.owner not in self._helpers
        if is_slot or key.carrier == "rng" or self._weight_of(key) is not None:
            return tensor  # it goes straight from the file to its parameter's device
        if len(devices := {tensor.device for tensor in tensors(self._live.get(key))}) == 1:
            return tensor.to(devices.pop())
        device = torch.device(saved_from)
        # A buffer moves with its module. Any other tensor may be on the CPU on purpose.
        known = device in self._devices or (device.type == "cpu" and key.carrier != "buffers")
        return tensor.to(device if known else self._devices[0])

    def _weight_of(self, key: Key) -> Tensor | None:
        if key.carrier in ("weights", "gradients") or key.slot == "grad":
            weight = self._live.get(Key("weights", key.owner, key.name))
            return self._live.get(key._replace(slot="")) if weight is None else weight
        return None

    def beside_parameters(self, state: Mapping[Key, Any]) -> dict[Key, Any]:
        """The gradients and optimizer slots of `state`. This begins to change the optimizers."""
        placed = {
            key: laid_out_like(weight, value)
            for key, value in state.items()
            if key.slot == "grad" and (weight := self._weight_of(key)) is not None
            if type(value) is Tensor
        }
        for adapter in self._inventory.adapters:
            if isinstance(adapter, OptimizerAdapter):
                _take_saved_kernels(adapter, state)
                placed |= adapter.placed(state)
        return placed


def _take_saved_kernels(adapter: OptimizerAdapter, state: Mapping[Key, Any]) -> None:
    """The saved settings, which replace the live ones, decide where `step` belongs."""
    for index, group in enumerate(adapter.groups):
        for name in group.keys() & {"fused", "capturable"}:
            group[name] = state.get(Key("schedule", adapter.owner, f"param_groups[{index}]", name))
    for inner in adapter.inner:
        _take_saved_kernels(inner, state)
