"""What the recorder and `save_state` need to know of a process group. They join no collective."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trainmem.state.carriers import Key
from trainmem.state.checkpoints.sharding import is_sharded
from trainmem.state.inventory import Inventory, numbered
from trainmem.state.optimizers import wrapped


def distributing(optimizers: Sequence[Any]) -> dict[str, Any]:
    """By name, the optimizers that only spread another over the ranks, as ZeRO does."""
    return {
        owner: optimizer
        for owner, optimizer in numbered("optimizer", optimizers)
        if any(base.__module__.startswith("torch.distributed.") for base in type(optimizer).__mro__)
        and wrapped(optimizer)
    }


def is_bookkeeping(key: Key, wrappers: dict[str, Any]) -> bool:
    """Such a wrapper's own attributes are caches, and copies gathered from the other ranks."""
    return key.carrier == "optimizer" and key.owner in wrappers


def holds_shards(inventory: Inventory) -> bool:
    """Does this rank have only a part of the weights or of the optimizer state?"""
    if distributing(inventory.optimizers):
        return True
    return any(map(has_sharded_weights, inventory.modules.values()))


def has_sharded_weights(module: nn.Module) -> bool:
    if any(map(is_sharded, module.parameters())):
        return True
    # The shards of FullyShardedDataParallel are ordinary tensors, so its wrappers are asked.
    if wrappers := _fsdp_wrappers(module).values():
        return any(wrapper.sharding_strategy.name != "NO_SHARD" for wrapper in wrappers)
    # A module from inside a wrapper has only the mark on its parameters.
    return any(getattr(parameter, "_fsdp_flattened", False) for parameter in module.parameters())


def _fsdp_wrappers(module: nn.Module) -> dict[str, Any]:
    library = sys.modules.get("torch.distributed.fsdp")
    if library is None:
        return {}
    wrapper_type = library.FullyShardedDataParallel
    return {name: part for name, part in module.named_modules() if isinstance(part, wrapper_type)}


def wrapper_attributes(
    inventory: Inventory, live: Mapping[Key, Any], saved: Mapping[Key, Any]
) -> dict[Key, Any]:
    """The live attributes of each FullyShardedDataParallel, with the saved mode.

    They describe the process. Restored, they would tell a new wrapper that it is set up already.
    """
    wrappers = {
        (owner, name)
        for owner, module in inventory.modules.items()
        for name in _fsdp_wrappers(module)
    }
    return {
        key: {**live[key], "training": attributes["training"]}
        for key, attributes in saved.items()
        if key.slot == "attributes" and (key.owner, key.name) in wrappers
    }
