"""What the recorder and `save_state` need to know of a process group. They join no collective."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainmem.state.carriers import Key
from trainmem.state.inventory import Inventory, numbered
from trainmem.state.sharded import distributes, fsdp_wrappers, has_sharded_weights


def distributing(optimizers: Sequence[Any]) -> dict[str, Any]:
    """By name, the optimizers that only spread another over the ranks, as ZeRO does."""
    return {
        owner: optimizer
        for owner, optimizer in numbered("optimizer", optimizers)
        if distributes(optimizer)
    }


def is_bookkeeping(key: Key, wrappers: dict[str, Any]) -> bool:
    """Such a wrapper's own attributes are caches, and copies gathered from the other ranks."""
    return key.carrier == "optimizer" and key.owner in wrappers


def holds_shards(inventory: Inventory) -> bool:
    """Does this rank have only a part of the weights or of the optimizer state?"""
    if distributing(inventory.optimizers):
        return True
    return any(map(has_sharded_weights, inventory.modules.values()))


def wrapper_attributes(
    inventory: Inventory, live: Mapping[Key, Any], saved: Mapping[Key, Any]
) -> dict[Key, Any]:
    """The live attributes of each FullyShardedDataParallel, with the saved mode.

    They describe the process. Restored, they would tell a new wrapper that it is set up already.
    """
    wrappers = {
        (owner, name)
        for owner, module in inventory.modules.items()
        for name in fsdp_wrappers(module)
    }
    return {
        key: {**live[key], "training": attributes["training"]}
        for key, attributes in saved.items()
        if key.slot == "attributes" and (key.owner, key.name) in wrappers
    }
