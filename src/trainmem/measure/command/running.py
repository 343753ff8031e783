"""Run the user's command twice: with a changed state as a check, and then to measure."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from trainmem.errors import warn
from trainmem.launch import failures
from trainmem.launch.commands import Command
from trainmem.launch.events import Finished, Progress, RecordAgain
from trainmem.launch.launcher import Launcher, Order
from trainmem.launch.plans import Options, Question, RecordingPlan
from trainmem.launch.runs import Run
from trainmem.launch.starting_folder import copy_start
from trainmem.measure.command import ENTRY_POINT, planning
from trainmem.measure.tapes.window import HEAD
from trainmem.report.text import first_few

_SEED = 0  # for the generators that the script leaves unseeded, so that both runs draw alike


@dataclass(frozen=True)
class Request:
    command: Command
    question: Question
    options: Options
    scratch: Path | None
    start_from: Path | None


def measure_command(request: Request, announce: Callable[[str], None]) -> None:
    """Leaves the result of each branch point in its run folder."""
    options = replace(request.options, seed=_SEED)
    with (
        tempfile.TemporaryDirectory(prefix="trainmem-", dir=request.scratch) as name,
        closing(Launcher(ENTRY_POINT, Path(name).resolve(), options, announce)) as launcher,
    ):
        runs = _Runs(launcher, request)
        question = planning.continued(request.question)
        plan = planning.wished(question)
        head = replace(plan, most=HEAD, is_long=False) if plan.is_long else plan
        changed = runs.changed(head)
        plan, question = planning.fitted(plan, question, changed, launcher.scratch)
        run = runs.measuring(plan, question, changed)
        while plan.is_long and run.early and not run.on_all_ranks(Finished):
            if (again := run.first(RecordAgain)) and again.needs_whole_check:
                whole = replace(plan, most=again.tapes)
                changed = runs.changed(whole, "since the script may act on its results later")
                plan = replace(plan, is_checked=True)
            elif plan.most is None:
                # Its length is now known, so it can be measured one update before it ends.
                plan = replace(plan, most=run.early[-1].step - plan.at - 1)
                question = replace(question, ends_with_script=True)
            else:
                break
            run = runs.measuring(plan, question, changed)
        if not run.on_all_ranks(Finished):
            failures.fail(
                "The command ended earlier in a later run than in the first, before it could be "
                "measured; pass a lower --at or --updates.",
                run,
            )
        for note in dict.fromkeys(launcher.notes):
            warn(note)
        if litter := launcher.litter():
            warn(f"The runs left {first_few(litter, 3)} outside scratch.")


class _Runs:
    def __init__(self, launcher: Launcher, request: Request) -> None:
        self._launcher = launcher
        self._command = request.command
        self._contents = None
        self._spent = 0  # updates
        if request.start_from:
            self._contents, checkpoint = copy_start(
                request.start_from, launcher.scratch, request.command
            )
            self._command = request.command.with_checkpoint(checkpoint)

    def changed(self, plan: RecordingPlan, why: str = "as a check") -> Run:
        run = self._run(f"recording with a changed state, {why}", plan)
        if not run.early:
            failures.fail(
                f"The command stepped no torch optimizer. {failures.why_no_step(run)}", run
            )
        return run

    def measuring(self, plan: RecordingPlan, question: Question, changed: Run) -> Run:
        question = replace(question, spent=self._spent)
        return self._run("recording", replace(plan, question=question, changed_run=changed.folder))

    def _run(self, purpose: str, plan: RecordingPlan) -> Run:
        launcher, said = self._launcher, {""}

        def is_done(run: Run) -> bool:
            for event in run.all(Progress):
                if event.text not in said:
                    said.add(event.text)
                    launcher.announce(f"  {event.text}")
            return run.on_all_ranks(Finished) or bool(run.first(RecordAgain))

        run = launcher.run(Order(purpose, self._command, self._contents, plan, is_done))
        failures.finished(launcher, self._command, run)
        self._spent += len(run.early)
        return run
