"""A trial is a resume with some suspects put back. This runs them, and keeps what they showed."""

import logging
from dataclasses import replace

from trainmem.audit.judging.divergence import LONGER
from trainmem.audit.outcome import TrialRow
from trainmem.audit.proving.case import Case
from trainmem.audit.proving.search import TrialResult, Unit
from trainmem.launch import failures
from trainmem.launch.events import Repaired
from trainmem.launch.launcher import Order
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER, Suspect

log = logging.getLogger(__name__)


class Trials:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.table: list[TrialRow] = []  # as the result shows them
        self.runs: dict[frozenset[str], Run] = {}  # by the suspects that were put back
        self.as_repaired: dict[str, Suspect] = {}  # each as it was when it was first put back

    def attempt(self, sets: list[Unit]) -> list[TrialResult]:
        runs = self._case.aligned.launcher.run_all([self._order(names) for names in sets])
        return [self._outcome(names, run) for names, run in zip(sets, runs, strict=True)]

    def _order(self, names: Unit) -> Order:
        case = self._case
        plan = case.judge.adapted(case.aligned.repair_plan([*names, *case.always]))
        # Searching the checkpoint takes time, so it is done once for each suspect.
        if set(names) <= {BATCH_ORDER, *self.as_repaired}:
            plan = replace(plan, look_in=[])
        purpose = f"resuming with {case.suspects.listed(names)} put back"
        return case.aligned.resume(purpose, plan, case.judge.early_stop())

    def _outcome(self, names: Unit, run: Run) -> TrialResult:
        failures.unbroken(self._case.aligned.task.resume, run)
        divergence = self._case.judge.divergence(run)
        # Fed batches cannot end a loop of the script's own where the reference's ended.
        if divergence and divergence.names == (LONGER,) and BATCH_ORDER in names:
            divergence = None
        agrees = divergence is None and not run.failed
        repaired = run.suspects(Repaired)
        uncompared = [name for event in run.all(Repaired) for name in event.others]
        changed = frozenset({BATCH_ORDER, *repaired, *uncompared} & set(names))
        self.as_repaired = repaired | self.as_repaired
        self.runs[frozenset(names)] = run
        if changed:
            self.runs[changed] = run
        if run.hung:
            self._case.aligned.launcher.notes.append(
                f"The resume with {self._case.suspects.listed(names)} put back timed out, so it "
                "shows nothing; raise --timeout."
            )
        elif not run.was_denied_a_write:
            self.table.append(TrialRow(repaired=self._case.suspects.paths(names), agrees=agrees))
            listed = self._case.suspects.listed(names)
            outcome = "agree" if agrees else "still differ"
            self._case.aligned.launcher.tell(f"with {listed} put back, the runs {outcome}")
        log.debug("With %s put back, the runs %s.", sorted(changed), _word(agrees, divergence))
        return TrialResult(agrees, changed, known=not (run.hung or run.was_denied_a_write))


def _word(agrees: bool, divergence: object) -> str:
    return "agree" if agrees else f"differ: {divergence or 'the resume fails'}"
