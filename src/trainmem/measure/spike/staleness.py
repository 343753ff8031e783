"""How far each layer's gradient outgrows its second moment (Wortsman et al., arXiv 2304.13013)."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.measure.spike.courses import Window
from trainmem.state.optimizers import SECOND_MOMENTS
from trainmem.state.ranks import gathered
from trainmem.state.values import local

_RISE = 2  # times a layer's calm ratio
_LEAD = 8  # updates before the spike, in which that rise is looked for


class Staleness:
    """`note` is called before each step of the run as it is."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._names = {id(p): name for name, p in window.loop.learner.model.named_parameters()}
        # By layer and update: √mean(g²/v), and the mean of √v.
        self._figures: dict[str, np.ndarray] = {}

    def note(self, optimizer: Any) -> None:
        at, state = self._window.replayed - 1, getattr(optimizer, "state", {})
        for group in optimizer.param_groups:
            for weight in group["params"]:
                slots = state.get(weight, {})
                moment: Any = next((slots[name] for name in SECOND_MOMENTS if name in slots), None)
                if id(weight) in self._names and _fits(moment, weight.grad):
                    gradient, moment = local(weight.grad).detach().float(), local(moment).float()
                    least = max(group["eps"] ** 2 if type(group.get("eps")) is float else 0, 1e-36)
                    ratio = (gradient.square() / moment.clamp(min=least)).mean().sqrt()
                    blank = np.full((self._window.count, 2), math.nan)
                    figures = self._figures.setdefault(self._names[id(weight)], blank)
                    figures[at] = float(ratio), float(moment.sqrt().mean())

    def stalest(self, onset: int, peak: int) -> dict[str, Any] | None:
        """The layer whose ratio rises most, if any does. `onset` and `peak` are updates."""
        layers: list[dict[str, Any]] = []
        for name, figures in self._figures.items():
            ratios = np.nan_to_num(figures[:, 0], nan=0.0, posinf=0.0)
            first = max(1, onset - _LEAD)
            calm = ratios[: max(first, 3)]
            near = ratios[first : min(peak, onset + _LEAD) + 1]
            if len(near) and (usual := float(np.median(calm))) and near.max() > _RISE * usual:
                at = first + int(near.argmax())
                layer = {"layer": name, "usual": usual, "ratio": float(near.max()), "at": at}
                layers.append(layer | {"root": float(figures[at, 1])})
        layers = [layer for of_rank in gathered(layers) for layer in of_rank]
        return max(layers, key=lambda layer: layer["ratio"] / layer["usual"], default=None)


def _fits(moment: Any, gradient: Tensor | None) -> bool:
    if not isinstance(moment, Tensor) or gradient is None or gradient.is_sparse:
        return False
    return (
        moment.is_floating_point() and moment.shape == gradient.shape and local(moment).numel() > 0
    )
