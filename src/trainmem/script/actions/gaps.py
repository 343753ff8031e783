"""How far some of a resume's tensors are from the reference's, in one update."""

import base64
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.script.events import Replayed
from trainmem.script.protocol import SKETCH
from trainmem.state.compare import identical
from trainmem.state.sketches import sketch
from trainmem.state.values import local
from trainmem.stats import tolerances


class Gap:
    """Sums of squares over its tensors. `Replayed` explains them."""

    def __init__(self, carrier: str) -> None:
        self.carrier = carrier
        self.squares = 0.0
        self.size = 0.0
        self.slack = 0.0
        # From this the audit tells how far two resumes are apart, though neither kept its tensors.
        self.sketch = np.zeros(SKETCH)
        self._count = 0

    def add(self, live: list[Any], recorded: list[Any]) -> "Gap":
        if len(live) != len(recorded):
            self.squares = math.inf
        for tensor, right in zip(live, recorded, strict=False):
            self._count += 1
            if tensor is not None and right is not None and local(tensor).shape == right.shape:
                self._add_pair(tensor, right)
            elif any(local(side).to_dense().any() for side in (tensor, right) if side is not None):
                self.squares = math.inf
        return self

    def _add_pair(self, tensor: Tensor, right: Tensor) -> None:
        reference = _flat(right)
        if right.is_floating_point():
            size = float(reference.nan_to_num(0, 0, 0).square().sum())
            self.size += size
            self.slack += size * self._roundings(right) ** 2
        if not identical(right, tensor):
            flat = _flat(tensor)
            gap = (flat - reference).masked_fill_(flat.isclose(reference, 0, 0, equal_nan=True), 0)
            self.squares += float(gap.square().sum().nan_to_num(math.inf, math.inf))
            self.sketch += sketch(gap.nan_to_num(0, 0, 0), SKETCH, seed=self._count)

    def _roundings(self, tensor: Tensor) -> float:
        """The relative gap of a few last bits in a weight, or of a sum taken in another order."""
        eps = torch.finfo(tensor.dtype).eps
        if self.carrier == "weights":
            flipped = min(1.0, tolerances.FLIPPED_IN_A_WEIGHT / max(1, tensor.numel()))
            return eps * math.sqrt(flipped)
        return min(tolerances.ROUNDINGS_IN_A_SUM * eps, tolerances.MOST_IN_A_SUM)


def replayed(gaps: list[Gap]) -> Replayed:
    sketches = np.stack([gap.sketch for gap in gaps]).astype("<f4").tobytes()
    return Replayed(
        carriers=[gap.carrier for gap in gaps],
        gaps=[math.sqrt(gap.squares) for gap in gaps],
        sizes=[math.sqrt(gap.size) for gap in gaps],
        slack=[math.sqrt(gap.slack) for gap in gaps],
        sketches=base64.b64encode(sketches).decode(),
    )


def _flat(tensor: Tensor) -> Tensor:
    dense = local(tensor).detach().to_dense().cpu()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double().reshape(-1)
