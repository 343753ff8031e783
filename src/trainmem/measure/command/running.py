"""Run the user's command twice: with a changed state as a check, and then to measure."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from trainmem.errors import warn
from trainmem.launch import failures
from trainmem.launch.commands import Command
from trainmem.launch.events import Finished, Progress, Taped
from trainmem.launch.launcher import Launcher, Order
from trainmem.launch.plans import Options, Question, RecordingPlan
from trainmem.launch.runs import Run
from trainmem.measure.command import ENTRY_POINT
from trainmem.measure.tapes.window import sizes_for, too_short
from trainmem.report.text import first_few

_SEED = 0  # for the generators that the script leaves unseeded, so that both runs draw alike


@dataclass(frozen=True)
class Request:
    command: Command
    question: Question
    at: int
    updates: int | None  # by default as many as the script has, up to the usual number
    options: Options
    scratch: Path | None


def measure_command(request: Request, announce: Callable[[str], None]) -> None:
    """Leaves the result in the question's run folder."""
    options = replace(request.options, seed=_SEED)
    with (
        tempfile.TemporaryDirectory(prefix="trainmem-", dir=request.scratch) as name,
        closing(Launcher(ENTRY_POINT, Path(name).resolve(), options, announce)) as launcher,
    ):
        plan = RecordingPlan(request.at, request.updates or sizes_for(request.question.name)[0])
        changed = _run(launcher, request, "recording with a changed state, as a check", plan)
        plan = replace(_fitted(plan, request, changed), question=request.question)
        run = _run(launcher, request, "recording", replace(plan, changed_run=changed.folder))
        if not run.on_all_ranks(Finished):
            failures.fail(
                "The command ended earlier in the second run than in the first, before it could be "
                "measured; pass a lower --at or --updates.",
                run,
            )
        for note in dict.fromkeys(launcher.notes):
            warn(note)
        if litter := launcher.litter():
            warn(f"The runs left {first_few(litter, 3)} outside scratch.")


def _fitted(plan: RecordingPlan, request: Request, changed: Run) -> RecordingPlan:
    """The measurement runs inside the training loop, so it has to begin before that ends."""
    if not changed.early:
        failures.fail(
            f"The command stepped no torch optimizer. {failures.why_no_step(changed)}", changed
        )
    recorded = changed.first(Taped)
    if recorded and not recorded.ended:
        return plan
    most = recorded.tapes - 1 if recorded else 0
    _, least = sizes_for(request.question.name)
    updates = request.updates or max(least, min(plan.updates, most * 3 // 4))
    if most <= updates:
        raise too_short(plan.at, updates, changed.early[-1].step)
    return replace(plan, updates=updates, most=most)


def _run(launcher: Launcher, request: Request, purpose: str, plan: RecordingPlan) -> Run:
    said = {""}

    def is_done(run: Run) -> bool:
        for event in run.all(Progress):
            if event.text not in said:
                said.add(event.text)
                launcher.announce(f"  {event.text}")
        return run.on_all_ranks(Finished)

    run = launcher.run(Order(purpose, request.command, None, plan, is_done))
    failures.finished(launcher, request.command, run)
    return run
