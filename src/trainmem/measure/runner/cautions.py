"""Cautions about a model or a probe that can be measured, but may not be what the user meant."""

import numpy as np
from torch import nn

from trainmem.learner.loop import LoopEngine
from trainmem.measure.runner.measurement import Drawn

SATURATED = 1e-3  # the default margin of the total variation


def setup_cautions(loop: LoopEngine, drawn: Drawn) -> list[str]:
    return _eval_mode(loop) + _saturation(loop) + _half_an_update(loop, drawn)


def _half_an_update(loop: LoopEngine, drawn: Drawn) -> list[str]:
    learner = loop.learner
    if (
        "a" not in drawn
        or not (learner.accumulation.pending + len(drawn["a"])) % learner.accumulate
    ):
        return []
    return [
        f"History A has a length of {len(drawn['a'])} and an update takes {learner.accumulate} "
        "batches, so A ends in the middle of one, and its last batches are in the gradients alone. "
        "Give each phase whole updates."
    ]


def _saturation(loop: LoopEngine) -> list[str]:
    rows = [len(chunk.examples) for chunk in loop.probe]
    if not np.average([chunk.uncertainty for chunk in loop.probe], weights=rows) < SATURATED:
        return []
    cure = (
        "If they are not logits, or to compare the logits, pass outputs='values'; or use a "
        "harder probe."
    )
    if loop.is_from_command:
        cure = "Branch earlier, with --at."
    return [
        "The distance is saturated: on the probe the model gives its likeliest class a mean "
        f"probability above {1 - SATURATED:g}, so large changes in the outputs show as almost "
        f"none. {cure}"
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
