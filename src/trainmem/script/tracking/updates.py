"""What is compared after each update: checksums of batches, weights, buffers and averages."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.script.discovery.access_paths import MISSING, Route, Scope, follow
from trainmem.script.discovery.layout import Layout
from trainmem.script.tracking.passes import Pass
from trainmem.state.checksums import checksum, combined, tensor_checksum
from trainmem.state.in_place import address
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import tensors


@dataclass
class Row:
    """What has happened since the last row: forward passes, then one or more optimizers' steps."""

    passes: list[Pass] = field(default_factory=list)
    modules: dict[int, nn.Module] = field(default_factory=dict)
    optimizers: list[Any] = field(default_factory=list)
    schedule: list[str] = field(default_factory=list)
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

    def following(self) -> "Row":
        """The next row, with the passes whose gradient may still come."""
        waiting = [each for each in self.passes if not (each.reached or each.carried)]
        for each in waiting:
            each.carried = True
        return Row(waiting)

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
        """The row as it is reported, and the checksum of each weight."""
        weights, buffers = ([tensor_checksum(t) for t in found] for found in self.tensors())
        row = {
            "batches": combined(each.batch for each in self.passes if each.reached and each.batch),
            "rng": self.rng,
            "schedule": combined(self.schedule),
            "weights": combined(weights),
            "buffers": combined(buffers),
            "skipped": self.skipped,
        }
        return row, set(weights)


def _distinct(found: list[Any]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in found if tensor is not None}.values())


class Averages:
    """Follows the shadows of the weights, and notices which of them move like an average.

    A kept copy of the best weights, or a checkpoint's dict, is a shadow that does not.
    """

    def __init__(self, routes: dict[str, list[Route]] | None = None) -> None:
        self.routes = routes or {}
        self.moving: set[str] = set()
        self._roots: dict[str, Any] = {}  # kept, for the row that is closed at exit
        self._last: dict[str, tuple[list[int], list[int]]] = {}
        self._weights: set[int] = set()

    def add(self, layout: Layout) -> None:
        found = {entry.path: entry.routes for entry in layout.found}
        new = {path: found[path] for path in layout.shadows}
        for owner, prefix in layout.shadow_modules:
            steps = tuple(("attribute", part) for part in prefix.split(".") if part)
            new[f"{owner}.{prefix}".strip(".")] = [(*route, *steps) for route in found[owner]]
        self.routes = {**new, **self.routes}

    def checksums(self, weights: set[int], saved: bool) -> dict[str, str]:
        """By "path#route": routes that led to one object may part when a variable is rebound."""
        if not self.routes:
            return {}
        scope, row = Scope(), {}
        sums: dict[int, list[int]] = {}
        for path, routes in self.routes.items():
            for index, (root, *steps) in enumerate(routes):
                if (running := scope.root(root)) is not MISSING:
                    self._roots[root] = running
                if root not in self._roots:
                    continue
                value, name = follow(self._roots[root], tuple(steps)), f"{path}#{index}"
                found = _contents(value)
                if id(value) not in sums:
                    sums[id(value)] = [tensor_checksum(tensor) for tensor in found]
                row[name] = combined(sorted(sums[id(value)]))
                self._judge(name, found, sums[id(value)], weights | self._weights, saved)
        self._weights = weights
        return row

    def _judge(
        self, path: str, found: list[Tensor], sums: list[int], weights: set[int], saved: bool
    ) -> None:
        addresses = list(map(address, found))
        before, self._last[path] = self._last.get(path), (addresses, sums)
        if before is None or not found:
            return
        # Buffers are left out, since only the weights' checksums are at hand.
        largest = max(range(len(found)), key=lambda index: found[index].numel())
        blended = sums[largest] not in weights and sums[largest] not in before[1]
        if blended and (addresses == before[0] or not saved):
            self.moving.add(path)


def _contents(value: Any) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    return tensors(value)
