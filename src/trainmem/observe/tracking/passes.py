"""Tells the forward passes that train from those that evaluate: by where their gradient goes."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.frames import function_of, module_of, stack
from trainmem.observe.frameworks import CALL_MACHINERY
from trainmem.observe.places import Site
from trainmem.state.checksums import checksum
from trainmem.state.values import as_bytes, local, tensors

_LEAST_DEPTH = 2  # of a site: the module, and the line that calls it


@dataclass
class Pass:
    """One call of a module from outside any module, with gradients on."""

    module: nn.Module
    batch: str | None  # a checksum of its inputs that are data
    site: Site
    frames: list[int]  # the id of each frame of the site
    on_device: bool  # does it get a tensor that is not on the CPU?
    reached: bool = False  # by a backward pass
    carried: bool = False  # over a step, as a GAN's generator is over its critic's
    depth: int = 0  # how much of the site lies inside the training step
    rows: Sequence[int] = ()  # checksums, if they are asked for

    @property
    def site_in_step(self) -> Site:
        return self.site[: self.depth or _LEAST_DEPTH]

    def await_gradient(self, output: Any) -> bool:
        """False if no gradient can come."""
        outputs = tensors(output)
        if not outputs:  # a distribution or a dataclass: assume that it trains if it can
            self.reached = any(parameter.requires_grad for parameter in self.module.parameters())
            return self.reached
        nodes = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
        for node in nodes:
            node.register_prehook(self._reach)
        return bool(nodes)

    def _reach(self, gradients: Any) -> None:
        self.reached = True


def data_in(inputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(inputs) if not tensor.requires_grad]


def row_checksums(inputs: tuple[Any, Any]) -> list[int]:
    """Of its first tensor, without the padding, which depends on a row's neighbours."""
    args, named = inputs
    named = next((argument for argument in args if isinstance(argument, Mapping)), named)
    data = data_in(named.get("input_ids")) or [tensor for tensor in data_in(inputs) if tensor.ndim]
    if not data:
        return []
    rows = list(local(data[0]).cpu())
    mask = named.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == data[0].shape[:2] and data[0].ndim > 1:
        rows = [row[kept] for row, kept in zip(rows, mask.bool().cpu(), strict=True)]
    elif data[0].ndim == 2 and not data[0].is_floating_point():
        rows = [row[row != 0] for row in rows]
    return [zlib.crc32(as_bytes(row).numpy().tobytes()) + (row.numel() << 32) for row in rows]


def begin(module: nn.Module, inputs: Any, *, locate: bool) -> Pass:
    data = data_in(inputs)
    frames = [frame for frame in stack() if module_of(frame) != CALL_MACHINERY] if locate else []
    site = [f"{type(module).__name__}, training={module.training}"]
    site += [f"{function_of(frame)}:{frame.f_lineno}" for frame in frames]
    on_device = not all(tensor.is_cpu for tensor in data)
    return Pass(module, checksum(data) if data else None, site, list(map(id, frames)), on_device)


def mark_depths(passes: list[Pass]) -> None:
    """At a backward pass: the step lies within the innermost frame that led to both."""
    running = {id(frame) for frame in stack()}
    for begun in passes:
        if begun.reached and not begun.depth:
            shared = (index for index, frame in enumerate(begun.frames) if frame in running)
            begun.depth = next(shared, 0) + _LEAST_DEPTH


def is_known(site: Site, known: list[Site]) -> bool:
    if any(site[: len(other)] == other for other in known):
        return True
    # A resume with a loop of its own has no line in common: then type and mode must do.
    functions = {line.rpartition(":")[0] for line in site[1:]}
    elsewhere = not any(other[-1].rpartition(":")[0] in functions for other in known)
    return elsewhere and any(site[0] == other[0] for other in known)
