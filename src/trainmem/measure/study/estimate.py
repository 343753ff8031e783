"""A dry run: each cell's time and memory, from a few timed steps of an untrained model."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from trainmem.learner.borrowing import borrowed
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Draw, Phase, steps
from trainmem.measure.runner.engine_choice import saved_sizes
from trainmem.measure.runner.seeds import threads
from trainmem.measure.study.building import Recipe, counts
from trainmem.measure.study.plan import StudyPlan
from trainmem.state.rng import global_state_preserved
from trainmem.state.snapshot import State
from trainmem.state.values import byte_count

FEW_ROWS = 4
PILOT_BYTES = 2**29  # of activations; a larger batch is judged by a part of it
PROCESS_BYTES = 6 * 10**8  # Python with torch


class _Pilot(NamedTuple):
    """All by the row."""

    step_seconds: float
    probe_seconds: float
    activation_bytes: float
    trained: State


def estimate(plan: StudyPlan) -> pd.DataFrame:
    """For one worker on the loop engine, with no early stop. A shared base is counted once."""
    study, rows = plan.study, []
    pilots: dict[tuple[str, ...], _Pilot] = {}
    bases: set[str] = set()
    with threads(study.threads), global_state_preserved():
        for recipe in plan.recipes(plan.cells):
            cell = recipe.cell
            setup = (cell.data, cell.model, cell.key["optimizer"])
            if setup not in pilots:
                pilots = {setup: _pilot(recipe)}
            pilot, job, wanted = pilots[setup], recipe.job(), counts(study, cell)
            drawing, drawn = _timed(lambda job=job: job.measurement.draw(0, 0))
            cost = job.measurement.cost(drawn, pilot.trained)
            step, probe = (
                study.batch_size * pilot.step_seconds,
                sum(len(y) for _, y in job.probe) * pilot.probe_seconds,
            )
            controls = (
                2 * step * sum(len(drawn[n]) for n in job.measurement.placebo_path(drawn))
                + 3 * probe
            )
            seconds = controls + wanted.repeats * (
                drawing + cost.steps * step + cost.probes * probe
            )
            if (base := plan.base_name(cell, 0)) not in bases:
                bases.add(base)
                seconds += cell.stage * len(recipe.data.x_train) * pilot.step_seconds
            largest = max(study.batch_size, study.base.batch_size if cell.stage else 0)
            memory: float = PROCESS_BYTES + (cost.states + 2) * byte_count(pilot.trained)
            memory += 1.5 * largest * pilot.activation_bytes + 2 * recipe.data.x_train.nbytes
            task = "diagnostics" if cell.diagnostics else study.measurement
            sizes = {"seeds": len(wanted.seeds), "repeats": wanted.repeats}
            figures = {"minutes": len(wanted.seeds) * seconds / 60, "memory_gb": memory / 1e9}
            rows.append({**cell.key, "measurement": task, **sizes, **figures})
    return pd.DataFrame(rows)


def _pilot(recipe: Recipe) -> _Pilot:
    train, draw = recipe.datasets[0], Draw(0, [0], "pilot")
    (x, y), few = recipe.datasets[1][: 8 * FEW_ROWS], Phase([train[:FEW_ROWS]])
    with borrowed(recipe.learner(0, None)[0], [(x, y)]) as loop:
        once, twice = (_saved(loop, Phase([train[:n]]), draw) for n in (FEW_ROWS, 2 * FEW_ROWS))
        per_row = max(1, twice - once) / FEW_ROWS  # the difference leaves out the weights
        count = int(max(FEW_ROWS, min(recipe.study.batch_size, PILOT_BYTES // per_row)))
        (trained,) = loop.advance([loop.base], [few], draw)
        phase = Phase([train[:count]] * 2)
        training = min(_timed(lambda: loop.advance([trained], [phase], draw))[0] for _ in range(2))
        probing, _ = _timed(lambda: loop.read(trained, loop.probe, False))
    return _Pilot(training / (2 * count), probing / len(x), per_row, trained)


def _saved(loop: LoopEngine, phase: Phase, draw: Draw) -> int:
    with saved_sizes() as sizes:
        loop.with_gradient(loop.base, steps(phase)[0], draw)
    return sum(sizes)


def _timed(function: Callable[..., Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    value = function()
    return time.perf_counter() - began, value
