"""Measuring one trained model: the controls, then its repeats block by block."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch

from trainmem.errors import InputError
from trainmem.learner.batchable import NotBatchable
from trainmem.learner.batched import BatchedEngine
from trainmem.learner.borrowing import borrowed
from trainmem.learner.engine import Engine
from trainmem.learner.learner import Learner
from trainmem.learner.loop import LoopEngine
from trainmem.measure.runner import controls
from trainmem.measure.runner.cautions import setup_cautions
from trainmem.measure.runner.description import (
    cpu_kind,
    describe,
    joint_fingerprint,
    model_fingerprint,
)
from trainmem.measure.runner.engine_choice import (
    EngineChoice,
    EngineTrial,
    choose,
    largest_floor,
    refusal,
)
from trainmem.measure.runner.measurement import Branches, Drawn, Measurement
from trainmem.state.values import byte_count

Facts = dict[str, Any]  # about one model and its controls; plain JSON


class FinishedBlock(NamedTuple):
    """A finished block of one seed's repeats."""

    seed: int
    start: int
    stop: int
    frame: pd.DataFrame
    facts: Facts
    seconds: float | None


@dataclass
class MeasurementJob:
    """All that is the same for every seed."""

    measurement: Measurement
    probe: list[Any]
    engine: str = "auto"
    metrics: Sequence[str] | None = None
    choice: EngineChoice | None = None  # made on the first seed
    outputs: str | None = None  # their kind, as found on the first seed
    cautions: Sequence[str] = ()
    capture: Mapping[str, Any] | None = None  # of a Learner that replays a script
    # Drawn before any training to check them. A loader may not give the same twice.
    drawn_early: dict[tuple[int, int], Drawn] = field(default_factory=dict)

    def draw(self, seed: int, repeat: int) -> Drawn:
        return self.drawn_early.pop((seed, repeat), None) or self.measurement.draw(seed, repeat)


def probe_cautions(job: MeasurementJob) -> list[str]:
    """Ready-made histories know their data, and so can look for the probe's rows in it."""
    look = getattr(job.measurement.histories, "cautions", None)
    return look(job.probe) if look else []


class SeedRun:
    """Measures one seed's Learner, whose state is restored afterwards.

    With the `facts` of an earlier call for this seed, the controls are not run again.
    """

    def __init__(
        self,
        job: MeasurementJob,
        loop: LoopEngine,
        seed: int,
        repeats: range,
        facts: Facts | None,
        first: Drawn,
    ) -> None:
        self.job, self.loop, self.seed, self.repeats = job, loop, seed, repeats
        self._held = {repeats[0]: first}
        self._cautions = setup_cautions(loop, first) + job.measurement.prepare(loop)
        self._trained = loop.base
        self.facts = facts or self._examine()

    def _examine(self) -> Facts:
        measurement, loop, drawn = self.job.measurement, self.loop, self._held[self.repeats[0]]
        run = Branches(loop, self.seed, self.repeats[:1], [drawn])
        checked, self._trained = controls.run_controls(run, measurement.placebo_path(drawn))
        return {
            "model": model_fingerprint(loop),
            "learner": describe(loop),
            "data": joint_fingerprint(
                [(phase.batches, phase.overrides) for phase in drawn.values()]
            ),
            "phases": {name: {"steps": len(p), **p.overrides} for name, p in drawn.items()},
            "device": str(loop.device),
            "snapshots": loop.place.name,
            "probe_rows": sum(len(set(chunk.examples.tolist())) for chunk in loop.probe),
            "cpu": cpu_kind(),
            "state_bytes": byte_count(self._trained),
            "cost": measurement.cost(drawn, self._trained)._asdict(),
            "cautions": self._cautions,
            "remarks": loop.remarks,  # cautions that are printed, but not raised as warnings
            "controls": checked,
        }

    def table(self, engine: Engine, repeats: Sequence[int]) -> pd.DataFrame:
        for repeat in repeats:
            if repeat not in self._held:
                self._held[repeat] = self.job.draw(self.seed, repeat)
        drawn, noise = [self._held[r] for r in repeats], self.facts["controls"]["probe_noise"]
        return self.job.measurement.table(Branches(engine, self.seed, repeats, drawn, noise))

    def parts(self, pause_every: int | None = None) -> Iterator[FinishedBlock]:
        """Blocks end at multiples of `pause_every`, so that the caller can stop there."""
        start = self.repeats.start
        while start < self.repeats.stop:
            began = time.perf_counter()
            pause = start - start % pause_every + pause_every if pause_every else self.repeats.stop
            ahead = range(start, min(pause, self.repeats.stop))
            frame = self._choose(ahead) if self.job.choice is None else None
            assert self.job.choice is not None
            block = ahead[: self.job.choice.width]
            seconds = None  # a trial's time says nothing about later blocks
            if frame is None:
                frame = self.block(block)
                seconds = time.perf_counter() - began
            self._held = {r: drawn for r, drawn in self._held.items() if r >= block.stop}
            self._trained = self.loop.base
            self.loop.frozen.check()
            yield FinishedBlock(self.seed, block.start, block.stop, frame, self.facts, seconds)
            start = block.stop

    def _choose(self, ahead: range) -> pd.DataFrame | None:
        measurement, drawn = self.job.measurement, self._held[ahead[0]]
        obstacle = "" if measurement.batchable else "this measurement reads the live model"
        obstacle = "the controls failed" if self.facts["controls"]["faults"] else obstacle
        phase, cost = (
            drawn[measurement.placebo_path(drawn)[0]],
            measurement.cost(drawn, self._trained),
        )
        floor = largest_floor(self.facts["controls"])
        trial = EngineTrial(
            self.loop, phase, self._trained, cost, ahead, self.table, obstacle, floor
        )
        self.job.choice, frame = choose(self.job.engine, trial)
        return frame

    def block_overhead(self) -> float:
        """Seconds that a batched block takes however few its repeats are."""
        if not (self.job.choice and self.job.choice.name == "batched"):
            return 0.0
        began = time.perf_counter()
        self.block(self.repeats[:1])
        return time.perf_counter() - began

    def block(self, repeats: range) -> pd.DataFrame:
        # A later seed or block may not suit the engine that suited the first.
        if self.job.choice and self.job.choice.name == "batched":
            try:
                return self.table(BatchedEngine(self.loop), repeats)
            except NotBatchable as obstacle:
                if self.job.engine == "batched":
                    raise refusal(obstacle) from obstacle
        self._trained, frames = self.loop.base, []
        for repeat in repeats:
            frames.append(self.table(self.loop, [repeat]))
            del self._held[repeat]
        return pd.concat(frames, ignore_index=True)


@contextmanager
def seed_run(
    job: MeasurementJob, learner: Learner, seed: int, repeats: range, facts: Facts | None = None
) -> Iterator[SeedRun]:
    if learner.accumulate != job.measurement.accumulate:
        job.measurement.count_in_updates(learner.accumulate)
        if hasattr(job.measurement.histories, "accumulated"):
            job.drawn_early = {}
    first = job.draw(seed, repeats[0])
    with borrowed(learner, job.probe, job.metrics, next(iter(first.values())).batches[:1]) as loop:
        job.outputs = job.outputs or loop.outputs
        if not job.capture or job.capture["faithful"] == "yes":  # of several seeds, the worst
            job.capture = learner.capture
        if loop.outputs != job.outputs:
            raise InputError(
                f"The outputs seem to be {job.outputs} for one seed and {loop.outputs} for "
                "another; pass the Learner outputs=."
            )
        yield SeedRun(job, loop, seed, repeats, facts, first)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """The thread count changes how sums are split, and so the last bits of every result."""
    before = torch.get_num_threads()
    if count and count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


Build = Callable[[int], Learner]
