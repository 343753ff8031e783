"""What a worker does. All that a task needs comes as its arguments, and it touches no file."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from trainmem.errors import InputError
from trainmem.measure.runner.counts import Work
from trainmem.measure.runner.description import versions
from trainmem.measure.runner.engine_choice import EngineChoice
from trainmem.measure.runner.seeds import FinishedBlock, threads
from trainmem.measure.runner.work import carry_out
from trainmem.measure.study.building import Recipe, counts
from trainmem.measure.study.code import Code
from trainmem.measure.study.settings import Cell, Study
from trainmem.state.rng import global_state_preserved
from trainmem.zoo.data import Data

_ONE_AT_A_TIME = threading.Lock()  # a worker's threads share the global random generators


class WorkOrder(NamedTuple):
    study: Study
    cell: Cell
    code: Code
    versions: Mapping[str, str]


def software() -> dict[str, str]:
    """The versions that results depend on, whatever the build of torch."""
    return {name: versions()[name].partition("+")[0] for name in ("trainmem", "torch")}


@contextmanager
def _working(order: WorkOrder, data: Data) -> Iterator[Recipe]:
    if software() != order.versions:
        raise InputError(
            f"A worker has {software()}, and the study runs on {dict(order.versions)}."
        )
    with _ONE_AT_A_TIME, threads(order.study.threads), global_state_preserved():
        yield Recipe(order.study, order.cell, order.code, data)


def train_base(order: WorkOrder, data: Data, seed: int) -> bytes:
    with _working(order, data) as recipe:
        return recipe.train_base(seed)


def measure_seed(
    order: WorkOrder,
    data: Data,
    work: Work,
    base: bytes,
    choice: EngineChoice | None,
    keep: Callable[[FinishedBlock, EngineChoice], None] | None = None,
) -> list[tuple[FinishedBlock, EngineChoice]]:
    """The finished parts are returned, or handed to `keep` as they come."""
    finished: list[tuple[FinishedBlock, EngineChoice]] = []
    with _working(order, data) as recipe:
        job = recipe.job()
        job.choice = choice

        def hand_over(part: FinishedBlock) -> None:
            assert job.choice is not None
            if keep:
                keep(part, job.choice)
            else:
                finished.append((part, job.choice))

        carry_out(
            job, counts(order.study, order.cell), work, *recipe.learner(work.seed, base), hand_over
        )
    return finished
