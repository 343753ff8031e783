"""What the recorder and `save_state` need to know of a process group. They join no collective."""

from collections.abc import Sequence
from typing import Any

from trainmem.state.carriers import Key
from trainmem.state.inventory import numbered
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
