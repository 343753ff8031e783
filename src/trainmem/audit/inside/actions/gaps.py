"""How far some of a resume's tensors are from the reference's, in one update."""

import base64
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.launch.events import Replayed
from trainmem.launch.protocol import SKETCH
from trainmem.state.checksums import tensor_checksum
from trainmem.state.sketches import sketch
from trainmem.state.values import local
from trainmem.stats import tolerances

_SMALLEST = 1e-60  # squared gap
_SMALL = 2**16  # elements


@dataclass(frozen=True)
class Outline:
    """What is kept of a large weight."""

    shape: torch.Size
    checksum: int
    norm: float
    sketch: np.ndarray

    @classmethod
    def of(cls, weight: Tensor) -> "Outline":
        flat = _flat(weight)
        return cls(local(weight).shape, tensor_checksum(weight), _norm(flat), sketch(flat, SKETCH))


def _norm(flat: Tensor) -> float:
    return float(torch.linalg.vector_norm(flat))


class GapSum:
    """Sums of squares over its tensors. `Replayed` explains them."""

    def __init__(self, carrier: str) -> None:
        self.carrier = carrier
        self.squares = 0.0
        self.size = 0.0
        self.slack = 0.0
        # From this the audit tells how far two resumes are apart, though neither kept its tensors.
        self.sketch = np.zeros(SKETCH)
        self._count = 0

    def add(self, live: list[Any], recorded: list[Any]) -> "GapSum":
        if len(live) != len(recorded):
            self.squares = math.inf
        for tensor, right in zip(live, recorded, strict=False):
            self._count += 1
            if tensor is None or right is None or local(tensor).shape != right.shape:
                present = [side for side in (tensor, right) if side is not None]
                if any(isinstance(s, Outline) or local(s).to_dense().any() for s in present):
                    self.squares = math.inf
            elif isinstance(right, Outline):
                self._add_outlined(tensor, right)
            else:
                self._add_pair(tensor, right)
        return self

    def _add_pair(self, tensor: Tensor, right: Tensor) -> None:
        reference = _flat(right)
        gap = _flat(tensor) - reference
        size = _norm(reference)
        distance = _norm(gap)
        if not math.isfinite(distance):
            if self.carrier == "gradients" and not (
                math.isfinite(size) or _flat(tensor).isfinite().all()
            ):
                return  # both have overflowed, so a scaler skips this update
            gap.masked_fill_(_flat(tensor).isclose(reference, 0, 0, equal_nan=True), 0)
            size = _norm(reference.nan_to_num(0, 0, 0))
            distance = _norm(gap.nan_to_num(math.inf, math.inf, math.inf))
            gap.nan_to_num_(0, 0, 0)
        self._add_size(size, tensor)
        if distance:
            self.squares += distance**2
            self.sketch += sketch(gap, SKETCH, seed=self._count)

    def _add_outlined(self, tensor: Tensor, right: "Outline") -> None:
        self._add_size(right.norm, tensor)
        if tensor_checksum(tensor) != right.checksum:
            gap = np.nan_to_num(Outline.of(tensor).sketch - right.sketch)
            # A few last bits may vanish in a sketch, but they are a gap all the same.
            self.squares += max(float(gap @ gap), _SMALLEST)
            self.sketch += gap

    def _add_size(self, norm: float, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            self.size += norm**2
            self.slack += (norm * self._roundings(local(tensor))) ** 2

    def _roundings(self, tensor: Tensor) -> float:
        """The relative gap of a few last bits in a weight, or of a sum taken in another order."""
        eps = torch.finfo(tensor.dtype).eps
        if self.carrier == "weights":
            flipped = min(1.0, tolerances.FLIPPED_IN_A_WEIGHT / max(1, tensor.numel()))
            return eps * math.sqrt(flipped)
        return min(tolerances.ROUNDINGS_IN_A_SUM * eps, tolerances.MOST_IN_A_SUM)


def replayed(gaps: list[GapSum]) -> Replayed:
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
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    # The difference of two near numbers is exact in their own precision. Small ones get more room.
    is_small = real.numel() <= _SMALL or not real.is_floating_point()
    return real.to(
        torch.float64 if is_small else torch.promote_types(real.dtype, torch.float32)
    ).reshape(-1)
