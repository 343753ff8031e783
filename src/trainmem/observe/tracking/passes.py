"""Tells the forward passes that train from those that evaluate: by where their gradient goes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import function_of, stack
from trainmem.state.checksums import checksum
from trainmem.state.values import tensors

_CALL_MACHINERY = "torch.nn.modules.module:"


@dataclass
class Pass:
    """One call of a module from outside any module, with gradients on."""

    module: nn.Module
    batch: str | None  # a checksum of its inputs that are data
    site: list[str]  # the module's type and mode, then the calling lines from the innermost out
    frames: list[int]
    reached: bool = False  # by a backward pass
    carried: bool = False  # over a step, as a GAN's generator is over its critic's
    depth: int = 0  # how much of the site lies inside the training step

    def await_gradient(self, output: Any) -> bool:
        """False if no gradient can come."""
        found = tensors(output)
        if not found:  # a distribution or a dataclass: assume that it trains if it can
            self.reached = any(parameter.requires_grad for parameter in self.module.parameters())
            return self.reached
        nodes = [tensor.grad_fn for tensor in found if tensor.grad_fn is not None]
        for node in nodes:
            node.register_prehook(self._reach)
        return bool(nodes)

    def _reach(self, gradients: Any) -> None:
        self.reached = True


def data_in(inputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(inputs) if not tensor.requires_grad]


def begin(module: nn.Module, inputs: Any, *, locate: bool) -> Pass:
    data = data_in(inputs)
    site, frames = [f"{type(module).__name__}, training={module.training}"], []
    for frame in stack() if locate else ():
        if not (function := function_of(frame)).startswith(_CALL_MACHINERY):
            site.append(f"{function}:{frame.f_lineno}")
            frames.append(id(frame))
    return Pass(module, checksum(data) if data else None, site, frames)


def mark_depths(passes: list[Pass]) -> None:
    """At a backward pass: the step lies within the innermost frame that led to both."""
    running = {id(frame) for frame in stack()}
    for each in passes:
        if each.reached and not each.depth:
            shared = (index for index, frame in enumerate(each.frames) if frame in running)
            each.depth = next(shared, 0) + 2


def is_known(site: list[str], known: list[list[str]]) -> bool:
    if any(site[: len(other)] == other for other in known):
        return True
    # A resume with a loop of its own has no line in common: then type and mode must do.
    functions = {line.rpartition(":")[0] for line in site[1:]}
    elsewhere = not any(other[-1].rpartition(":")[0] in functions for other in known)
    return elsewhere and any(site[0] == other[0] for other in known)
