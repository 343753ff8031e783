"""Measure the rounding noise, as the gap between two resumes of one checkpoint.

Two resumes may also draw other random numbers or other batches. That is no rounding, and would
hide faults, so it is taken away step by step until the noise is small.
"""

import logging
from dataclasses import replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging.noise import RoundingNoise, WithinNoise, noise_between
from trainmem.audit.proving.case import Case, open_case
from trainmem.launch import failures
from trainmem.launch.events import Compared
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER, Suspect
from trainmem.state.divergence import BATCH
from trainmem.stats.tolerances import ROUNDING, TOO_NOISY

log = logging.getLogger(__name__)
_BRIEF = 3  # updates, as few as show whether a gap comes again


def case_under_noise(
    aligned: Aligned, averages: list[str], *, in_brief: bool = False
) -> tuple[Case, WithinNoise]:
    """Every resume replays the reference's gradients. `in_brief`, none goes past that replay."""
    judge = WithinNoise(aligned.reference, averages, in_brief=in_brief)
    resumed, second = _two_resumes(aligned, judge, [])
    if in_brief and not judge.differs_at_once(resumed):
        return case_under_noise(aligned, averages)
    for run in (resumed, second):
        failures.finished(aligned.launcher, aligned.task.resume, run)
    noise = noise_between(resumed, second, judge.window)

    def measured_with(repairs: list[str]) -> RoundingNoise:
        log.debug("The noise is %s, so it is measured with %s put back.", noise.relative, repairs)
        runs = _two_resumes(aligned, judge, repairs)
        return noise if any(run.failed for run in runs) else noise_between(*runs, judge.window)

    varying = _varying(resumed, second)
    timers = [s.name for s in varying if s.carrier is None and s.form in ("number", "text")]
    unused = [s.name for s in varying if s.carrier == "rng" and s.constant]
    drawn = [s.name for s in varying if s.name not in timers + unused and (s.users or s.carrier)]
    if drawn and noise.largest > ROUNDING:
        noise = measured_with(drawn)
    # A generator that had not moved by the save may be drawn from after it.
    if unused and noise.relative["gradients"] > TOO_NOISY:
        drawn += unused
        noise = measured_with(drawn)
    always: tuple[str, ...] = ()
    if BATCH not in noise.stable and noise.relative["gradients"] > TOO_NOISY:
        noise = measured_with([*drawn, BATCH_ORDER])
        resumed = _on_fed_batches(aligned, judge, resumed)
        always = (BATCH_ORDER,)
    log.debug("The noise is %s. Two resumes agree in %s.", noise.relative, noise.stable)
    judge = replace(judge, noise=noise)
    return replace(open_case(aligned, judge, resumed, timers, averages), always=always), judge


def _two_resumes(aligned: Aligned, judge: WithinNoise, repairs: list[str]) -> tuple[Run, Run]:
    plan = judge.adapted(aligned.repair_plan(repairs))
    if judge.in_brief:
        baseline = replace(plan.baseline, updates=min(_BRIEF, judge.window), ends=False)
        plan = replace(plan, baseline=baseline, look_in=[])
    order = aligned.resume("resuming, to measure the noise", plan)
    first, second = aligned.launcher.run_all([order, order])
    for run in (first, second):
        failures.unbroken(aligned.task.resume, run)
    return first, second


def _varying(first: Run, second: Run) -> list[Suspect]:
    """The suspects whose value after the load is another in each resume."""
    others = second.suspects(Compared)
    return [
        suspect
        for name, suspect in first.suspects(Compared).items()
        if name in others and suspect.checksum != others[name].checksum
    ]


def _on_fed_batches(aligned: Aligned, judge: WithinNoise, resumed: Run) -> Run:
    """A resume on the reference's batches, with the suspects of the plain one."""
    plan = judge.adapted(aligned.repair_plan([BATCH_ORDER]))
    fed = aligned.launcher.run(aligned.resume("resuming on the reference's batches", plan))
    for rank, events in resumed.by_rank(Compared).items():
        fed.add(rank, events[0])
    return fed
