"""The stream as the optimizer meets it: each update's gradient at fixed weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, steps
from trainmem.measure.order.recorded import DealtUpdate, RecordedRows
from trainmem.observe.patches import Patches
from trainmem.state.optimizers import held_parameters, innermost
from trainmem.state.ranks import gathered
from trainmem.state.sketches import sketch
from trainmem.state.snapshot import State
from trainmem.state.values import local
from trainmem.stats.regimes import PooledSeries, Stretch, find_regimes, regime_of_steps

SKETCH = 509  # values that a gradient is folded into; a prime, so that no layer's rows line up
_SETTLING = (
    16  # updates, after which a loss scale fits, and layers that start at zero pass gradients
)
_MIXED = 128  # batches, whose variance is that of independent rows


def gradient_sketch(gradients: Iterable[Tensor]) -> np.ndarray:
    flat = [local(gradient).detach().to_dense().flatten() for gradient in gradients]
    return sketch(torch.cat(flat), SKETCH)


def examine_stream(loop: LoopEngine, rows: RecordedRows) -> dict[str, Any]:
    """Its regimes, and the memory within them, as plain values."""
    rng, count = np.random.default_rng(0), len(rows.updates)
    # From all over the span, or the updates that these weights have seen would be a regime.
    settling = rows.dealt(rng.permutation(rows.count))[: min(_SETTLING, max(1, count // 8))]
    (state,) = loop.advance([loop.base], [Phase(settling)], Draw(0, [0], "settling"))
    series = PooledSeries(count, SKETCH)
    for step, vector in enumerate(_sketches(loop, state, rows.updates)):
        series.add(step, vector)
    stretches = find_regimes(series)
    variance, correlated = series.memory(stretches)
    mixed = _variance_when_mixed(loop, state, rows, stretches, series.means(stretches))
    return {
        "stretches": stretches,
        "correlated": correlated if variance else None,
        # Rows that are alike within one batch cost as much as those of neighbouring batches do.
        "clumped": max(1.0, variance / mixed) if mixed else 1.0,
    }


def mixed_regimes(
    rows: RecordedRows, stretches: list[Stretch], rng: np.random.Generator
) -> list[list[DealtUpdate]]:
    """For each regime, its rows reshuffled."""
    regimes = regime_of_steps(stretches)
    numbers = range(regimes.max() + 1)
    return [rows.dealt(rng.permutation(rows.rows_of(regimes == number))) for number in numbers]


def _variance_when_mixed(
    loop: LoopEngine, state: State, rows: RecordedRows, stretches: list[Stretch], means: np.ndarray
) -> float:
    if not rows.movable:
        return 0.0
    every, squares = -(-len(rows.updates) // _MIXED), []
    regimes = mixed_regimes(rows, stretches, np.random.default_rng(1))
    for batches, mean in zip(regimes, means, strict=True):
        squares += [
            np.square(vector - mean).sum() for vector in _sketches(loop, state, batches[::every])
        ]
    finite = [square for square in squares if np.isfinite(square)]
    return float(np.mean(finite)) if finite else 0.0


def _sketches(loop: LoopEngine, state: State, batches: Sequence[Any]) -> Iterator[np.ndarray]:
    """Each from the script's whole step, which knows how to accumulate, scale and reduce.

    An optimizer's gradients are read after its last backward pass, before any clipping.
    """
    cores = [core for optimizer in loop.learner.optimizers for core in innermost(optimizer)]
    latest: dict[int, np.ndarray] = {}
    stepped: set[int] = set()

    def after_backward(backward: Any, /, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        for core in cores:
            weights = held_parameters(core)
            if id(core) not in stepped and any(weight.grad is not None for weight in weights):
                gradients = (torch.zeros_like(w) if w.grad is None else w.grad for w in weights)
                latest[id(core)] = gradient_sketch(gradients)

    patches = Patches()
    with ExitStack() as stack:
        stack.callback(patches.undo)
        patches.around(torch.autograd, "backward", after_backward)
        for core in cores:
            stack.enter_context(core.register_step_post_hook(lambda o, *_: stepped.add(id(o))))
        for step in steps(Phase(batches)):
            latest.clear()
            stepped.clear()
            loop.load(state)
            loop.stepper.step(loop.seeded_batch(step, Draw(0, [0], "sketch")))
            yield np.sum(gathered(sum(latest.values(), np.zeros(SKETCH))), axis=0)
