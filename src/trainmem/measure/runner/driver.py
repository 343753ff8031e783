"""Running a measurement over seeds and repeats in this process."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trainmem.errors import InputError, check_choice, warn
from trainmem.learner.learner import Learner
from trainmem.learner.probe import materialised
from trainmem.measure.results.result import Result
from trainmem.measure.runner.assembly import assemble
from trainmem.measure.runner.counts import Counts, Work, as_seeds
from trainmem.measure.runner.description import joint_fingerprint, versions
from trainmem.measure.runner.engine_choice import ENGINES, EngineChoice
from trainmem.measure.runner.journal import Journal, opened_together
from trainmem.measure.runner.measurement import Measurement
from trainmem.measure.runner.resume import check_same_run, check_seeds_kept
from trainmem.measure.runner.seeds import (
    Build,
    Facts,
    FinishedBlock,
    MeasurementJob,
    probe_cautions,
    threads,
)
from trainmem.measure.runner.sequential import until_settled
from trainmem.measure.runner.work import built, carry_out
from trainmem.progress import progress
from trainmem.state.ranks import in_lockstep
from trainmem.state.rng import global_state_preserved

Source = Learner | Build
Seeds = int | Iterable[int] | None
R = TypeVar("R", bound=Result)

LONG_SECONDS, QUICK_SECONDS = 60, 0.25  # for a whole measurement, and for one repeat
# Models from the first repeats, which decide how many more are needed, are cached up to this size.
KEPT_BYTES = 2**28


def measure(
    kind: type[R],
    measurement: Measurement,
    source: Source,
    probe: Any,
    *,
    seeds: Seeds,
    repeats: int,
    engine: str,
    out: str | Path | None,
    metrics: Sequence[str] | None = None,
    precision: float | None = None,
    analysis: Mapping[str, Any] | None = None,
    budget: float | None = None,
) -> R:
    """With a `budget` in seconds, repeats are added until the verdicts are settled."""
    check_choice("engine", engine, ENGINES)
    if not callable(measurement.histories):
        raise InputError("histories must be a function of a numpy Generator: histories(rng).")
    build, counts = _as_build(source), Counts(_seeds_for(source, seeds), repeats, precision)
    metrics = [metrics] if isinstance(metrics, str) else metrics
    together = isinstance(source, Learner) and source.on_all_ranks
    with global_state_preserved(), in_lockstep(together):
        job = MeasurementJob(measurement, materialised(probe), engine, metrics)
        _check_histories(job, counts)
        counted = {"repeats": repeats, "precision": precision, "engine": engine, "metrics": metrics}
        identity = identity_of(job, source, counted)
        with opened_together(out, identity) as journal:
            run = _Run(job, counts, build, journal)

            def result_with(count: int, more: Mapping[str, Any]) -> R:
                run.counts = replace(counts, repeats=count)
                run.finish()
                return kind(*assemble(job, run.counts, journal, {**(analysis or {}), **more}))

            if budget is None:
                result = result_with(repeats, {})
            else:
                done = max((part.stop for part in journal.parts()), default=0)
                result = until_settled(result_with, done, budget)
            if out is not None and journal.writes:
                result.write(Path(out))
    for caution in result.doubts():
        warn(caution)
    return result


def identity_of(job: MeasurementJob, source: Source, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What must be the same for a run folder to be continued."""
    capture = source.capture if isinstance(source, Learner) else None
    return {
        "measurement": job.measurement.name,
        **job.measurement.settings(),
        **settings,
        "probe": joint_fingerprint(job.probe),
        "torch": versions()["torch"],
        **({"window": capture["window"]} if capture and "window" in capture else {}),
    }


class _Run:
    def __init__(self, job: MeasurementJob, counts: Counts, build: Build, journal: Journal) -> None:
        self.job, self.counts, self.build, self.journal = job, counts, build, journal
        self.waiting: dict[int, Learner] = {}
        self.warned: set[str] = set()
        self.announced, self.state_bytes = False, 0
        self.remaining: Sequence[Work] = ()
        if "engine" in journal.notes:
            job.choice = EngineChoice(**journal.notes["engine"])

    def finish(self) -> None:
        with threads(self.job.choice and self.job.choice.threads):
            if self.journal.parts() and not self.remaining:
                check_seeds_kept(self.counts, self.journal)
                check_same_run(self.job, self.counts, self.build, self.journal)
            while remaining := self.counts.remaining(self.journal):
                self.remaining = remaining
                total = sum(len(work.repeats) for work in remaining)
                with progress(self.job.measurement.name, total) as self.advance:
                    for work in remaining:
                        self._do(work)

    def _do(self, work: Work) -> None:
        began = time.perf_counter()
        learner = self.waiting.pop(work.seed, None) or built(self.build, work.seed)
        seconds = time.perf_counter() - began
        carry_out(self.job, self.counts, work, learner, seconds, self._keep, self._examined)
        piloting = self.counts.precision and "design" not in self.journal.notes
        if piloting and self.state_bytes <= KEPT_BYTES:
            # Drop cached learners that share this model object: the build has overwritten them.
            self.waiting = {s: o for s, o in self.waiting.items() if o.model is not learner.model}
            self.waiting[work.seed] = learner

    def _keep(self, part: FinishedBlock) -> None:
        if "engine" not in self.journal.notes and self.job.choice:
            self.journal.note("engine", self.job.choice._asdict())
        self.journal.add(part)
        if self.job.choice and self.job.choice.name == "loop":
            self._say_if_long(part.facts)
        self.advance(part.stop - part.start)

    def _examined(self, facts: Facts) -> None:
        self.state_bytes = facts["state_bytes"]
        for caution in set(facts["cautions"]) - self.warned:
            self.warned.add(caution)
            warn(caution)
        # Delay the estimate of time, since quick repeats may yet be run many at once.
        if expected_seconds(facts, 1) - facts["setup_seconds"] > QUICK_SECONDS:
            self._say_if_long(facts)

    def _say_if_long(self, facts: Facts) -> None:
        seconds = sum(expected_seconds(facts, len(work.repeats)) for work in self.remaining)
        if seconds > LONG_SECONDS and not self.announced:
            print(_notice(self.job.measurement.name, seconds, facts), file=sys.stderr)
        self.announced = True


def expected_seconds(facts: Facts, repeats: int) -> float:
    """For one seed on the loop engine, from the timings of its controls."""
    cost, timed = facts["cost"], facts["controls"]
    per_repeat = cost["steps"] * timed["step_seconds"] + cost["probes"] * timed["probe_seconds"]
    return float(facts["setup_seconds"] + repeats * per_repeat)


def snapshot_bytes(facts: Facts) -> int:
    return int(facts["state_bytes"] * facts["cost"]["states"])


def _notice(name: str, seconds: float, facts: Facts) -> str:
    place = {"device": f"on {facts['device']}", "cpu": "in CPU memory", "disk": "on disk"}
    megabytes = snapshot_bytes(facts) / 1e6
    size = f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{max(megabytes, 1):.0f} MB"
    return (
        f"trainmem: {name} should take up to about {seconds / 60:.0f} min. Beside what training "
        f"needs, its snapshots take up to {size} {place[facts['snapshots']]}."
    )


def _as_build(source: Source) -> Build:
    if isinstance(source, Learner):
        return lambda seed: source
    if not callable(source) or hasattr(source, "parameters"):
        raise InputError(
            "The first argument must be a trainmem.Learner(model, optimizer), or a function "
            f"build(seed) that returns one, not {type(source).__name__}."
        )
    return source


def _seeds_for(source: Source, seeds: Seeds) -> tuple[int, ...]:
    one = isinstance(source, Learner)
    chosen = as_seeds((1 if one else 5) if seeds is None else seeds)
    if one and len(chosen) > 1:
        raise InputError(
            "One Learner is one model, so it cannot have several seeds; pass a build(seed) "
            "function that trains a model for each, or raise repeats."
        )
    return chosen


def _check_histories(job: MeasurementJob, counts: Counts) -> None:
    """Draw twice before any training, to catch empty data and a single-use iterator."""
    keys = [(seed, repeat) for seed in counts.seeds[:2] for repeat in range(min(2, counts.repeats))]
    job.drawn_early = {key: job.measurement.draw(*key) for key in keys[:2]}
    job.cautions = probe_cautions(job)
    for caution in job.cautions:
        warn(caution)
