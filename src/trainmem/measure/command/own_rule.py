"""Notice early that a script updates its weights by a rule of its own, with no optimizer."""

from typing import Any

import torch
from torch import Tensor

from trainmem.measure.tapes.containers import sample_of

_CHANGES = 8  # of one weight, each between two backward passes


class OwnRule:
    def __init__(self) -> None:
        self._has_optimizer = False
        self._last: tuple[Tensor, Tensor] | None = None  # a weight, and a sample of its values
        self._changes = 0

    def rule_out(self, *_: Any, **__: Any) -> None:
        self._has_optimizer = True

    def is_shown_by(self, loss: Any) -> bool:
        """Call it before each backward pass. Those that change no weight do not count."""
        weight = None if self._has_optimizer else _a_weight(loss)
        if weight is None:
            return False
        sample = sample_of(weight)
        if self._last and self._last[0] is weight:
            self._changes += not torch.equal(self._last[1], sample)
        self._last = weight, sample
        return self._changes >= _CHANGES


def _a_weight(loss: Any) -> Tensor | None:
    """The nearest one that the loss depends on."""
    nodes: list[Any] = [getattr(loss, "grad_fn", None)]
    for node in nodes:
        if hasattr(node, "variable"):
            return node.variable
        following = (later for later, _ in getattr(node, "next_functions", ()))
        nodes += [later for later in following if later not in nodes]
    return None
