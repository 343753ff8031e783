"""Cautions about a model or a probe that can be measured, but may not be what the user meant."""

import numpy as np
from torch import nn

from trainmem.engines.loop import LoopEngine

SATURATED = 1e-3  # the default margin of the total variation


def setup_cautions(loop: LoopEngine) -> list[str]:
    return _eval_mode(loop) + _saturation(loop)


def _saturation(loop: LoopEngine) -> list[str]:
    rows = [len(chunk.examples) for chunk in loop.probe]
    if not np.average([chunk.uncertainty for chunk in loop.probe], weights=rows) < SATURATED:
        return []
    return [
        "The distance is saturated: on the probe the model gives its likeliest class a mean "
        f"probability above {1 - SATURATED:g}, so large changes in the outputs show as almost "
        "none. If they are not logits, or to compare the logits, pass outputs='values'; or "
        "use a harder probe."
    ]


def _eval_mode(loop: LoopEngine) -> list[str]:
    loop.load(loop.base)
    layers = list(loop.learner.model.modules())
    if loop.learner.step or any(m.training for m in layers) or not any(map(_has_modes, layers)):
        return []
    return [
        "The whole model is in eval mode, so its steps run without dropout and with frozen "
        "BatchNorm statistics; call model.train() first unless that is how it trains."
    ]


def _has_modes(module: nn.Module) -> bool:
    drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return drops or getattr(module, "track_running_stats", False)
