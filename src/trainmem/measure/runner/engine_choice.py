"""Choosing the engine, once: batched only where it is valid, agrees with the loop and is faster."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from trainmem.errors import InputError
from trainmem.learner.batchable import NotBatchable, check_batchable
from trainmem.learner.batched import BatchedEngine
from trainmem.learner.batches import private_copy
from trainmem.learner.engine import Engine, groups
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, steps
from trainmem.measure.runner.measurement import Cost
from trainmem.privacy import error_text
from trainmem.state.compare import identical
from trainmem.state.rng import generator_adapters
from trainmem.state.snapshot import State
from trainmem.state.values import byte_count

ENGINES = ("auto", "loop", "batched")
LOOP_BLOCK = 8  # repeats between two writes to the journal
LEAST_WIDTH = 16  # narrower batches gain too little to pay for the trial
LEAST_GAIN = 1.5
NOISE_SLACK = 10  # noise floors by which two runs of one repeat may differ
CPU_BYTES, CPU_WIDTH, GPU_WIDTH = 160 * 2**20, 256, 1024


class EngineChoice(NamedTuple):
    name: str
    width: int  # repeats in a block
    threads: int
    reason: str


class EngineTrial(NamedTuple):
    """What the choice can look at."""

    loop: LoopEngine
    phase: Phase
    trained: State
    cost: Cost
    repeats: Sequence[int]
    table: Callable[[Engine, Sequence[int]], pd.DataFrame]
    obstacle: str  # against batching, if one is known already
    noise_floor: float = 0.0


def choose(asked: str, trial: EngineTrial) -> tuple[EngineChoice, pd.DataFrame | None]:
    """The choice, and the first block's table if the trial has already made it."""
    threads = torch.get_num_threads()
    if asked == "loop":
        return EngineChoice("loop", LOOP_BLOCK, threads, "asked for"), None
    try:
        width, first, reason = _try_batched(trial, must=asked == "batched")
    except NotBatchable as obstacle:
        if asked == "batched":
            raise refusal(obstacle) from obstacle
        return EngineChoice("loop", LOOP_BLOCK, threads, str(obstacle)), None
    return EngineChoice("batched", width, threads, reason), first


def refusal(obstacle: NotBatchable) -> InputError:
    return InputError(f"The batched engine cannot run this, because {obstacle}; use engine='loop'.")


def _try_batched(trial: EngineTrial, must: bool) -> tuple[int, pd.DataFrame, str]:
    if trial.obstacle:
        raise NotBatchable(trial.obstacle)
    check_batchable(trial.loop.learner)
    if not must and len(trial.repeats) < LEAST_WIDTH:
        raise NotBatchable(f"fewer than {LEAST_WIDTH} repeats gain little from batching")
    width = _width(trial, least=1 if must else LEAST_WIDTH)
    block, batched = trial.repeats[:width], BatchedEngine(trial.loop)
    reference, loop_seconds = _timed(trial, trial.loop, block[:1])
    try:
        table, seconds = _timed(trial, batched, block)
    except (NotBatchable, InputError):
        raise
    except Exception as error:  # the loop has just run the same code, so this is vmap's doing
        raise NotBatchable(
            f"the model fails under vmap ({error_text(error).splitlines()[0][:160]})"
        ) from error
    if not agree(
        reference, table.iloc[: len(reference)], 1e-3, 1e-6 + NOISE_SLACK * trial.noise_floor
    ):
        raise NotBatchable("it disagrees with the loop on a trial repeat")
    if must:
        return width, table, "asked for"
    if LEAST_GAIN * seconds > loop_seconds * len(block):  # vmap's first call is slow
        table, seconds = _timed(trial, batched, block)
    if LEAST_GAIN * seconds > loop_seconds * len(block):
        raise NotBatchable("batching was not faster on a trial")
    return width, table, "it agreed with the loop on a trial, and was faster"


def _timed(
    trial: EngineTrial, engine: Engine, repeats: Sequence[int]
) -> tuple[pd.DataFrame, float]:
    began = time.perf_counter()
    return trial.table(engine, repeats), time.perf_counter() - began


def agree(first: pd.DataFrame, second: pd.DataFrame, tolerance: float, slack: float = 1e-6) -> bool:
    """Equal, but for differences of `tolerance` times each column's largest number."""
    if first.shape != second.shape or list(first) != list(second):
        return False
    for name in first:
        x, y = first[name].to_numpy(), second[name].to_numpy()
        if x.dtype.kind != "f":
            close = np.array_equal(x, y)
        else:
            room = slack + tolerance * np.abs(np.nan_to_num(x)).max()
            close = np.allclose(x, y, rtol=0, atol=room, equal_nan=True)
        if not close:
            return False
    return True


def largest_floor(controls: Mapping[str, Any]) -> float:
    return float(max(*controls["probe"].values(), *controls["placebo"].values()))


def _width(trial: EngineTrial, least: int) -> int:
    """As many replicas as fit the memory budget, as a power of two."""
    loop, cost = trial.loop, trial.cost
    budget, widest = CPU_BYTES, CPU_WIDTH
    if loop.device.type == "cuda":
        budget, widest = torch.cuda.mem_get_info(loop.device)[0] // 3, GPU_WIDTH
    outputs = 4 * sum(chunk.values for chunk in next(groups(loop.probe)))
    per_repeat = cost.states * (byte_count(trial.trained) + outputs) + cost.responses * 4 * outputs
    if least == 1 or per_repeat * least <= budget:
        per_repeat += _activation_bytes(loop, trial.phase)
    if least > 1 and per_repeat * least > budget:
        raise NotBatchable(f"{least} copies of this model do not fit the memory budget")
    return 2 ** int(np.log2(np.clip(budget // per_repeat, 1, widest)))


def _activation_bytes(loop: LoopEngine, phase: Phase) -> int:
    """Size up one step and one probe batch, and refuse a step that only the loop can repeat."""
    step, draw, learner = steps(phase)[0], Draw(0, [0], "trial"), loop.learner
    generators = generator_adapters(learner.generators)
    with saved_sizes() as training:
        halfway = loop.with_gradient(loop.base, step, draw)
    after = [adapter.read() for adapter in generators]
    loop.seeded_batch(step, draw)
    if not identical(after, [adapter.read() for adapter in generators]):
        raise NotBatchable("the step draws random numbers")
    for key in loop.base.differences(halfway):
        if key.carrier not in ("buffers", "gradients"):
            raise NotBatchable(f"the forward pass changes {key.path}")
    if loop.device.type == "cpu":  # there the probe runs a few replicas at a time
        return 2 * sum(training)
    largest = max(loop.probe, key=lambda chunk: chunk.values)
    with loop.probing(loop.base), torch.enable_grad(), saved_sizes() as probing:
        learner.predict(learner.model, private_copy(largest.batch, loop.device))
    return max(2 * sum(training), 2 * max(probing, default=0))


@contextmanager
def saved_sizes() -> Iterator[list[int]]:
    sizes: list[int] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
