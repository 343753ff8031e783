"""Read what tells the causes of a jump in the loss apart, without waiting for a device."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmem.observe.discovery.live import Live
from trainmem.state.modules import parameters_of
from trainmem.state.optimizers import SECOND_MOMENTS, held_parameters, innermost
from trainmem.state.sampling import sample, spread
from trainmem.state.values import has_data, local
from trainmem.watching.moments import (
    EPOCH,
    GRADIENT_NORM,
    IN_EVAL_MODE,
    LOSS_SCALE,
    OPTIMIZER_STEPS,
    OVER_SECOND_MOMENT,
)

_MOST_MODULES = 16  # of each model
_TENSORS = 8
_ELEMENTS = 64


class Signs:
    """Those that cost next to nothing, and so are read at each update."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []

    def follow(self, live: Live) -> None:
        trained = filter(_is_trained, live.of_kind("module").values())
        parts = (part for model in trained for part in spread(list(model.modules()), _MOST_MODULES))
        self._modules = list(map(weakref.ref, parts))

    def read(self, optimizer: Any, scale: Tensor | None, epoch: int) -> dict[str, Any]:
        """Numbers, and copies of those that are on a device."""
        modules = (reference() for reference in self._modules)
        signs: dict[str, Any] = {
            IN_EVAL_MODE: sum(
                part is not None and vars(part).get("training") is False for part in modules
            )
        }
        for name, value in ((OPTIMIZER_STEPS, _first_count(optimizer)), (LOSS_SCALE, scale)):
            if type(value) is Tensor and value.numel() == 1:
                signs[name] = value.item() if value.is_cpu else value.clone()
            elif type(value) in (int, float):
                signs[name] = value
        if epoch:
            signs[EPOCH] = epoch
        return signs


def _is_trained(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in parameters_of(model).values())


def _first_count(optimizer: Any) -> Any:
    state = vars(optimizer).get("state")
    slots = next(iter(state.values()), None) if isinstance(state, dict) else None
    return slots.get("step") if type(slots) is dict else None


@dataclass
class GradientSample:
    """A few elements of a few gradients, as the step got them, and their second moments."""

    gradients: Tensor
    moments: Tensor | None
    lengths: list[int]  # of each weight's part
    sizes: list[int]  # of those weights
    beta2: float  # 0 unless the optimizer corrects the bias of those moments

    def tensors(self) -> list[Tensor]:
        return [self.gradients] if self.moments is None else [self.gradients, self.moments]

    def signs(self, on_host: list[Tensor], steps: float) -> dict[str, float]:
        """`on_host` are its tensors, once they are there."""
        gradients, *moments = (tensor.float().numpy().astype(float) for tensor in on_host)
        starts = np.cumsum([0, *self.lengths[:-1]])
        with np.errstate(all="ignore"):  # a scaler's overflow is no error
            squares = gradients**2
            means = np.add.reduceat(squares, starts) / self.lengths
            signs = {GRADIENT_NORM: math.sqrt(means @ self.sizes)}
            if moments:
                correction = 1 - self.beta2 ** max(1, steps)
                ratios = np.add.reduceat(squares / np.maximum(moments[0], 1e-30), starts)
                signs[OVER_SECOND_MOMENT] = math.sqrt(np.max(ratios / self.lengths) * correction)
        return {
            name: float(f"{value:.4g}") for name, value in signs.items() if math.isfinite(value)
        }


def gradient_sample(optimizer: Any) -> GradientSample | None:
    core = innermost(optimizer)[0]
    state = getattr(core, "state", {})
    gradients: list[Tensor] = []
    moments, sizes = [], []
    with torch.no_grad():
        for weight in spread(held_parameters(core), _TENSORS):
            gradient = None if weight.grad is None else local(weight.grad)
            if gradient is None or not _is_usual(gradient, gradients):
                continue
            gradients.append(sample(gradient, _ELEMENTS).reshape(-1))
            sizes.append(gradient.numel())
            slots = state.get(weight, {})
            moment: Any = next((slots[name] for name in SECOND_MOMENTS if name in slots), None)
            moment = local(moment) if isinstance(moment, Tensor) else None
            if _is_usual(moment, gradients) and moment.shape == gradient.shape:
                moments.append(sample(moment, _ELEMENTS).reshape(-1))
        if not gradients:
            return None
        joined = torch.cat(moments) if len(moments) == len(gradients) else None
        return GradientSample(
            torch.cat(gradients), joined, list(map(len, gradients)), sizes, _beta2(core)
        )


def _beta2(optimizer: Any) -> float:
    betas = optimizer.param_groups[0].get("betas")
    is_adams = type(betas) in (list, tuple) and len(betas) == 2 and type(betas[1]) is float
    return float(betas[1]) if is_adams else 0.0


def _is_usual(tensor: Any, others: list[Tensor]) -> bool:
    """And on the device of the others."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not has_data(tensor):
        return False
    is_real = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
    return is_real and all(other.device == tensor.device for other in others[:1])
