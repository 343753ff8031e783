"""Why a placebo is not 0: rounding noise in the gradients, or state that snapshots miss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from trainmem.learner.loop import LoopEngine
from trainmem.measure.runner.measurement import Branches
from trainmem.state.compare import differing, distance
from trainmem.state.ranks import gathered
from trainmem.state.snapshot import State
from trainmem.state.values import local
from trainmem.stats.rounding import limit_of_precision

MOST_STEPS = 8

Gradients = dict[int, list[Tensor]]  # by parameter, one for each backward pass of a step


class Diagnosis(NamedTuple):
    cause: str  # "rounding", "update" if equal gradients gave unequal updates, or "state"
    size: float = 0.0  # of the rounding noise, relative to the gradient or the update


def diagnose(run: Branches, path: Sequence[str]) -> Diagnosis:
    """Take each step three times from one state, and give the later runs the first's gradients.

    Under rounding noise the gradients nearly agree, and equal gradients give equal states. A
    counter outside the Learner can be as small, but it moves them by the same amount each time.
    """
    loop, state = run.engine, run.start
    assert isinstance(loop, LoopEngine)
    limit, largest, changes, curvature = rounding_limit(loop), 0.0, 0.0, 0.0
    places = ((name, index) for name in path for index in range(len(run.drawn[0][name])))
    for name, index in islice(places, MOST_STEPS):
        runs: list[Gradients] = []
        ends = []
        for _ in range(3):
            with _recorded(loop, runs[0] if runs else {}) as gradients:
                ends += run.train([state], name, part=range(index, index + 1))
            runs.append(gradients)
        first, second, third = map(_flat, runs)
        if not all(gathered(first.shape == second.shape == third.shape)):
            return Diagnosis("state")
        if 0 < (norm := _norm(first)) < math.inf:
            change = _norm(second - first) / norm
            if not change <= limit:
                return Diagnosis("state")
            largest, changes = max(largest, change), changes + change
            curvature += _norm(third - second - (second - first)) / norm
        if not (gap := max(gathered(_update_gap(state, ends[0], ends[1], limit)))) <= limit:
            return Diagnosis("update")
        largest, state = max(largest, gap), ends[0]
    steady = curvature < changes / 5
    return Diagnosis("rounding", largest) if largest and not steady else Diagnosis("state")


def _norm(values: Tensor) -> float:
    return math.hypot(*gathered(float(values.norm())))


def rounding_limit(loop: LoopEngine) -> float:
    dtypes = {p.dtype for p in loop.learner.model.parameters() if p.is_floating_point()}
    if loop.learner.autocast:
        dtypes.add(loop.learner.autocast)
    return limit_of_precision(torch.finfo(dtype).eps for dtype in dtypes)


@contextmanager
def _recorded(loop: LoopEngine, replay: Gradients) -> Iterator[Gradients]:
    """Copy each gradient to the CPU as it arrives, and then replace it by the one in `replay`."""
    gradients: Gradients = {}

    def record(parameter: Tensor) -> None:
        assert parameter.grad is not None
        of_parameter = gradients.setdefault(id(parameter), [])
        of_parameter.append(local(parameter.grad).detach().to("cpu", copy=True))
        if len(of_parameter) <= len(earlier := replay.get(id(parameter), [])):
            local(parameter.grad).detach().copy_(earlier[len(of_parameter) - 1])

    with ExitStack() as hooks:
        for parameter in loop.stepper.trained:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(record))
        yield gradients


def _flat(gradients: Gradients) -> Tensor:
    parts = [
        g.to_dense().flatten()
        for _, of_parameter in sorted(gradients.items())
        for g in of_parameter
    ]
    return torch.cat([torch.zeros(1), *parts])


def _update_gap(start: State, first: State, second: State, limit: float) -> float:
    """The distance between two runs' weights, relative to the step that the first one took."""
    if differing(first, second, limit):
        return math.inf
    weights = [key for key in first.only("weights") if key in start]
    gap, step = (
        math.hypot(*(distance(first[key], other[key]) or 0.0 for key in weights))
        for other in (second, start)
    )
    return gap / step if step and math.isfinite(step) else 0.0
