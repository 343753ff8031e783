"""The update record: what took part in one update, and its checksums."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.observe.compat.pytorch import direct_tensors
from trainmem.observe.tracking.passes import Pass
from trainmem.state.checksums import checksum, combined, tensor_checksum, tensor_checksums
from trainmem.state.divergence import BATCH, BUFFERS, RNG, SCHEDULE, SKIPPED, WEIGHTS, Checksums
from trainmem.state.optimizers import held_parameters
from trainmem.state.rng import current_device, global_generators
from trainmem.state.values import local

_NO_HYPERPARAMETERS = {"params", "param_names", "initial_lr"}


@dataclass
class UpdateRecord:
    """Forward passes, and then the steps of one or more optimizers."""

    passes: list[Pass] = field(default_factory=list)
    modules: dict[int, nn.Module] = field(default_factory=dict)  # called in training mode
    optimizers: list[Any] = field(default_factory=list)
    stepped: list[Tensor] = field(default_factory=list)
    schedule: list[str] = field(default_factory=list)  # a checksum for each group at each step
    rates: list[float] = field(default_factory=list)  # likewise, if they are asked for
    losses: list[Tensor] = field(default_factory=list)
    rng: int | None = None  # a checksum, at the first pass
    overflows: list[Tensor] = field(default_factory=list)  # a scaler's flags, on their device
    caches: set[tuple[int, str]] = field(default_factory=set)  # buffers to leave out

    def add_pass(self, begun: Pass) -> None:
        if self.rng is None:
            self.rng = tensor_checksum(torch.get_rng_state())
            if begun.on_device:
                self.rng ^= _of_the_device()
        if begun.module.training:
            self.modules[id(begun.module)] = begun.module

    def describe_step(self, optimizer: Any) -> None:
        """For `checksums`. This reads each rate that is on a device."""
        self.stepped += held_parameters(optimizer)  # ZeRO-3 takes them away again after the step
        for group in optimizer.param_groups:
            fields = sorted(group.keys() - _NO_HYPERPARAMETERS)
            self.schedule.append(checksum([group[name] for name in fields]))

    def following(self) -> "UpdateRecord":
        """The next record, with the passes whose gradient may still come."""
        waiting = [begun for begun in self.passes if not (begun.reached or begun.carried)]
        for begun in waiting:
            begun.carried = True
        return UpdateRecord(waiting, caches=self.caches)

    def trained(self) -> list[nn.Module]:
        reached = {id(begun.module): begun.module for begun in self.passes if begun.reached}
        return list({**self.modules, **reached}.values())

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The weights and the buffers that took part."""
        parts = [part for module in self.trained() for part in module.modules()]
        parameters, buffers = direct_tensors(parts, self.caches)
        # If master copies are stepped, a module's own parameters may be gathered or empty now.
        if self.stepped and set(map(id, self.stepped)).isdisjoint(map(id, parameters)):
            parameters = []
        trainable = [p for p in parameters if p is not None and p.requires_grad]
        return _distinct([*trainable, *self.stepped]), _distinct(buffers)

    def structure(self) -> str:
        """What a script sets now and then, and no state_dict holds."""
        parts = [part for module in self.trained() for part in module.modules()]
        parameters, _ = direct_tensors(parts, self.caches)
        flags = [p.requires_grad for p in (*parameters, *self.stepped) if p is not None]
        return combined([bytes(flags).hex(), bytes(part.training for part in parts).hex()])

    @property
    def skipped(self) -> bool:
        """By a scaler. To ask waits for the device."""
        return any(local(flag).item() for flag in self.overflows)

    @property
    def loss(self) -> float | None:
        return sum(map(float, self.losses)) if self.losses else None

    @cached_property
    def tensor_checksums(self) -> tuple[list[int], list[int]]:
        """Of each weight and each buffer. Ask only once the update is whole."""
        weights, buffers = self.tensors()
        return tensor_checksums(weights), tensor_checksums(buffers)

    def checksums(self) -> Checksums:
        weights, buffers = self.tensor_checksums
        return {
            BATCH: combined(begun.batch for begun in self.passes if begun.reached and begun.batch),
            RNG: str(self.rng),
            SCHEDULE: combined(self.schedule),
            SKIPPED: str(self.skipped),
            WEIGHTS: combined(weights),
            BUFFERS: combined(buffers),
        }


def _of_the_device() -> int:
    """A checksum of its generator's state, which is kept on the host."""
    if (name := current_device()) is None or (generator := global_generators().get(name)) is None:
        return 0
    return tensor_checksum(generator.get_state().cpu())


def _distinct(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())
