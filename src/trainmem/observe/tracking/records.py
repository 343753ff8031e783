"""The update record: what took part in one update, and its checksums."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.observe.tracking.passes import Pass
from trainmem.state.checksums import checksum, combined, tensor_checksum, tensor_checksums
from trainmem.state.optimizers import held_parameters


@dataclass
class UpdateRecord:
    """Forward passes, and then the steps of one or more optimizers."""

    passes: list[Pass] = field(default_factory=list)
    modules: dict[int, nn.Module] = field(default_factory=dict)
    optimizers: list[Any] = field(default_factory=list)
    schedule: list[str] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    rng: int | None = None
    skipped: bool = False

    def add_pass(self, begun: Pass) -> None:
        if self.rng is None:
            self.rng = tensor_checksum(torch.get_rng_state())
        if begun.module.training:
            self.modules[id(begun.module)] = begun.module

    def add_step(self, optimizer: Any) -> None:
        self.optimizers.append(optimizer)
        for group in optimizer.param_groups:
            fields = sorted(group.keys() - {"params", "param_names", "initial_lr"})
            self.schedule.append(checksum([group[name] for name in fields]))

    def following(self) -> "UpdateRecord":
        """The next record, with the passes whose gradient may still come."""
        waiting = [each for each in self.passes if not (each.reached or each.carried)]
        for each in waiting:
            each.carried = True
        return UpdateRecord(waiting)

    def trained(self) -> list[nn.Module]:
        reached = {id(each.module): each.module for each in self.passes if each.reached}
        return list({**self.modules, **reached}.values())

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and the buffers that took part."""
        parts = [part for module in self.trained() for part in module.modules()]
        weights: list[Any] = [p for part in parts for p in part._parameters.values()]
        weights += [p for optimizer in self.optimizers for p in held_parameters(optimizer)]
        buffers = [b for part in parts for b in part._buffers.values()]
        return _distinct(weights), _distinct(buffers)

    def checksums(self) -> tuple[dict[str, Any], set[int]]:
        """The fields of the `Update` event, and the checksum of each weight."""
        weights, buffers = (tensor_checksums(found) for found in self.tensors())
        fields = {
            "batches": combined(each.batch for each in self.passes if each.reached and each.batch),
            "rng": str(self.rng),
            "schedule": combined(self.schedule),
            "weights": combined(weights),
            "buffers": combined(buffers),
            "skipped": self.skipped,
            "loss": sum(map(float, self.losses)) if self.losses else None,
            "labels": "".join(self.labels),
        }
        return fields, set(weights)


def _distinct(found: list[Any]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in found if tensor is not None}.values())
