"""The versions and configuration that a record notes for each process."""

import os
import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

from trainmem import privacy
from trainmem.state.inventory import Inventory, numbered
from trainmem.state.modules import parameters_of
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import is_data

_LIBRARIES = (
    "torch",
    "numpy",
    "torchvision",
    "lightning",
    "transformers",
    "accelerate",
    "trainmem",
)


def settings_of(inventory: Inventory) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": str(held_parameters(inventory.optimizers[0])[0].device),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "seed": torch.initial_seed(),
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
        "model": type(inventory.model).__name__,
        "model.parameters": sum(p.numel() for p in parameters_of(inventory.model).values()),
    }
    settings |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    for owner, optimizer in numbered("optimizer", inventory.optimizers):
        settings[owner] = type(optimizer).__name__
        defaults = getattr(optimizer, "defaults", {})
        for index, group in enumerate(optimizer.param_groups):
            fields = {name: group[name] for name in defaults if name in group}
            rate = group.get("initial_lr", defaults.get("lr"))
            fields["lr"] = None if rate is None else float(rate)
            settings |= _public(f"{owner}.param_groups[{index}]", fields, optimizer)
    settings |= {name: type(part).__name__ for name, part in inventory.extras.items()}
    for _, owner, part in inventory.parts:
        settings[owner] = type(part).__name__
        if isinstance(part, torch.optim.lr_scheduler.LRScheduler):
            fixed = (i for i in vars(part).items() if i[0][0] != "_" and i[0] != "last_epoch")
            settings |= _public(
                owner, {name: value for name, value in fixed if is_data(value)}, part
            )
    return settings


def _public(prefix: str, fields: dict[str, Any], holder: Any) -> dict[str, Any]:
    """With a checksum for each string that neither the script nor the holder's class spells."""
    privacy.read_source(["__main__", *(kind.__module__ for kind in type(holder).__mro__)])
    public = {}
    for name, value in fields.items():
        if not privacy.looks_like_a_name(str(name)):
            name = privacy.shown_name(str(name), after=prefix)
        public[f"{prefix}.{name}"] = privacy.shown_data(value)
    return public


def rates_of(optimizers: Sequence[Any]) -> list[float | None]:
    """Rates that are tensors on an accelerator are read together."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    far = [rate for rate in rates if isinstance(rate, torch.Tensor) and not rate.is_cpu]
    if far:
        read = torch.stack([rate.reshape(()).to(far[0].device) for rate in far]).cpu()
        near = dict(zip(map(id, far), read, strict=True))
        rates = [near.get(id(rate), rate) for rate in rates]
    return [None if rate is None else float(rate) for rate in rates]
