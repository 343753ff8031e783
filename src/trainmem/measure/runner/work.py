"""Build one seed's Learner and measure its repeats, in this process or on a worker."""

import time
from collections.abc import Callable

import numpy as np
import torch

from trainmem.errors import InputError
from trainmem.learner.learner import Learner
from trainmem.measure.runner.counts import STOP_EVERY, Counts, Work, headline
from trainmem.measure.runner.seeds import Build, Facts, FinishedBlock, MeasurementJob, seed_run
from trainmem.state.rng import global_generators, reseed


def built(build: Build, seed: int) -> Learner:
    torch.manual_seed(seed)  # also for a GPU that `build` is the first to use
    reseed(global_generators().values(), seed)
    with torch.inference_mode(False), torch.enable_grad():
        learner = build(seed)
    if not isinstance(learner, Learner):
        raise InputError(
            f"build(seed) must return a trainmem.Learner, not {type(learner).__name__}."
        )
    return learner


def carry_out(
    job: MeasurementJob,
    counts: Counts,
    work: Work,
    learner: Learner,
    build_seconds: float,
    keep: Callable[[FinishedBlock], None],
    announce: Callable[[Facts], None] = lambda facts: None,
) -> None:
    began, deltas = time.perf_counter(), work.deltas
    choosing = job.choice is None
    with seed_run(job, learner, work.seed, work.repeats, work.facts) as run:
        run.facts.setdefault("setup_seconds", build_seconds + time.perf_counter() - began)
        announce(run.facts)
        for part in run.parts(STOP_EVERY if counts.early_stop else None):
            if counts.precision and "block_seconds" not in run.facts and not work.repeats.start:
                run.facts["block_seconds"] = run.block_overhead() if choosing else None
            keep(part)
            if counts.early_stop:
                deltas = np.concatenate([deltas, headline([part])])
                if counts.settled(deltas):
                    break
