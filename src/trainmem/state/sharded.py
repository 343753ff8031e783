"""Which optimizers and modules give each rank only a share. Nothing here joins a collective."""

import sys
from typing import Any

from torch import nn

from trainmem.state.checkpoints.sharding import is_sharded
from trainmem.state.modules import parameters_of
from trainmem.state.optimizers import wrapped


def distributes(optimizer: Any) -> bool:
    """Does it only spread another optimizer over the ranks, as ZeRO does?"""
    bases = type(optimizer).__mro__
    is_torchs = any(base.__module__.startswith("torch.distributed.") for base in bases)
    return is_torchs and bool(wrapped(optimizer))


def has_sharded_weights(module: nn.Module) -> bool:
    parameters = parameters_of(module).values()
    if any(map(is_sharded, parameters)):
        return True
    # The shards of FullyShardedDataParallel are ordinary tensors, so its wrappers are asked.
    if wrappers := fsdp_wrappers(module).values():
        return any(wrapper.sharding_strategy.name != "NO_SHARD" for wrapper in wrappers)
    # A module from inside a wrapper has only the mark on its parameters.
    return any(getattr(parameter, "_fsdp_flattened", False) for parameter in parameters)


def fsdp_wrappers(module: nn.Module) -> dict[str, Any]:
    library = sys.modules.get("torch.distributed.fsdp")
    if library is None:
        return {}
    wrapper_type = library.FullyShardedDataParallel
    return {name: part for name, part in module.named_modules() if isinstance(part, wrapper_type)}
