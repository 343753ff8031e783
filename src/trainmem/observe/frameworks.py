"""All that the observer knows of particular libraries. This imports none of them."""

import sys
from collections.abc import Iterable
from typing import Any

# Their optimizers only pass calls on to one inside, which the walk finds.
_WRAPPING = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "ignite")
_TRAINING = ("torch", "torchdata", "transformers", "trainmem", *_WRAPPING)
_COMMAND_LINES = ("hydra", "click", "typer", "fire", "absl")
_LIBRARIES = frozenset({*_TRAINING, *_COMMAND_LINES, *sys.stdlib_module_names})

CALL_MACHINERY = "torch.nn.modules.module"  # its frames stand between a call and its `forward`
TRAINER_STATE = "trainer_state.json"  # marks a folder that `Trainer` finds by its name


def package(module: str) -> str:
    return module.partition(".")[0]


def is_library(module: str) -> bool:
    """Is this never the user's own code, even while it runs the training loop?"""
    return package(module) in _LIBRARIES


def wraps_optimizers(module: str) -> bool:
    return package(module) in _WRAPPING


def is_there_to_save(function: str) -> bool:
    """Lightning and `Trainer` both name such functions in this way."""
    return function.endswith("save_checkpoint")


def only_creates_slots(optimizer: Any) -> bool:
    """`torch.distributed.checkpoint` steps a fresh optimizer with zero gradients and lr 0."""
    groups = optimizer.param_groups
    if any(group.get("lr", 1) != 0 for group in groups):
        return False
    gradients = (p.grad for group in groups for p in group["params"] if p.grad is not None)
    shards = (getattr(gradient, "_local_tensor", gradient) for gradient in gradients)
    return not any(shard.to_dense().any() for shard in shards)


def rebuilds_buckets(modules: Iterable[Any]) -> bool:
    """DDP does after its first iteration, which changes the order of its sums."""
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    wrappers = (part for module in modules for part in module.modules() if isinstance(part, ddp))
    return any(wrapper.static_graph or not wrapper.find_unused_parameters for wrapper in wrappers)


def blames_a_peer(error: BaseException | None) -> bool:
    """Does this error only say that a collective failed?"""
    in_backend = any(backend in str(error).lower() for backend in ("gloo", "nccl"))
    return in_backend or type(error).__module__ == "torch.distributed"
