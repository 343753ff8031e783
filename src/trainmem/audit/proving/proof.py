"""Proof by repair: find the least set of suspects that, put back, makes the runs agree.

A suspect is confirmed as a culprit if the runs agree with the whole set put back, and differ with
this one left out. To "put back" is to give a resumed run the reference's value.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from trainmem.audit.outcome import Culprit, TrialRow
from trainmem.audit.proving.case import Case
from trainmem.audit.proving.faults import Fault, merged
from trainmem.audit.proving.search import Search, Unit, names_of
from trainmem.audit.proving.trials import Trials
from trainmem.launch.budget import OutOfRuns
from trainmem.launch.events import AtMerge, Compared, Repaired
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER, Suspect
from trainmem.report.text import first_few
from trainmem.state.divergence import BATCH

_SAMPLED_UPDATES = 8  # in which a generator must show that the batches depend on it


@dataclass(frozen=True)
class Proof:
    culprits: list[Culprit] = field(default_factory=list)  # none if no repair made the runs agree
    repairs: dict[str, Unit] = field(default_factory=dict)  # for each confirmed culprit, by path
    trials: list[TrialRow] = field(default_factory=list)
    repaired: Run | None = None  # the resume that agrees, with all culprits put back


def prove(case: Case) -> Proof:
    proof = _prove(case, trials := Trials(case), [])
    if proof.culprits or not (more := _set_on_the_way(case, trials)):
        return proof
    case = replace(case, suspects=case.suspects.with_more(more))
    second = _prove(case, Trials(case), [suspect.name for suspect in more])
    return replace(second, trials=[*proof.trials, *second.trials])


def _set_on_the_way(case: Case, trials: Trials) -> list[Suspect]:
    """Variables that are lost, though the plain resume has them right by its first forward pass.

    It works them out on the way, say on finding a buffer empty. With the buffer put back it does
    not, so they show only in a trial.
    """
    more: dict[str, Suspect] = {}
    for run in trials.runs.values():
        still_differ = run.suspects(Compared).keys() - case.suspects.by_name.keys()
        at_merge = run.suspects(AtMerge)
        more |= {name: at_merge[name] for name in sorted(still_differ & at_merge.keys())}
    return [
        suspect for suspect in more.values() if not (suspect.constant or suspect.form == "number")
    ]


def _prove(case: Case, trials: Trials, set_on_the_way: list[str]) -> Proof:
    by_name = case.suspects.by_name
    launcher = case.aligned.launcher
    search = Search(
        trials.attempt, lambda name: by_name[name].parent, launcher.width, launcher.runs_left
    )
    first = case.judge.divergence(case.resumed)
    wrong_from_first_batch = first is not None and first.index == 0 and BATCH in first.names
    candidates = case.suspects.candidates(wrong_from_first_batch)
    # Once a trial shows that the list of suspects is incomplete, larger sets would be in vain.
    least = search.least(
        takewhile(lambda _: set_on_the_way or not _set_on_the_way(case, trials), candidates)
    )
    if least is None:
        return Proof(trials=trials.table)

    whole_set = frozenset(names_of(least))
    repaired = trials.runs.get(whole_set)
    faults = []
    for unit in least:
        # If that very set was not tried, the resume with nothing put back stands in for it.
        without_it = trials.runs.get(whole_set - set(unit), case.resumed)
        carrier = by_name[unit[0]].carrier or case.carrier_changed(without_it, repaired)
        suspect = _as_one_suspect(unit, case, trials, repaired)
        faults.append(Fault(unit, suspect, carrier, confirmed=search.is_needed(unit)))
    with suppress(OutOfRuns):  # then the batches alone are blamed
        for name in _generators_behind_fed_batches(case, trials, whole_set):
            faults.append(Fault((name,), trials.as_repaired[name], "rng", confirmed=True))
    faults = merged(faults, list(by_name.values()), set_on_the_way)
    culprits = [case.culprit(f.suspect, f.carrier, confirmed=f.confirmed) for f in faults]
    repairs = {fault.suspect.path: fault.unit for fault in faults if fault.confirmed}
    for culprit in culprits:
        if culprit.confirmed:
            launcher.tell(f"confirmed by repair: {culprit.carrier}, in {culprit.path}")
    return Proof(culprits, repairs, trials.table, repaired)


def _as_one_suspect(unit: Unit, case: Case, trials: Trials, repaired: Run | None) -> Suspect:
    """A unit is one suspect, or several variables of one object that were tested as a group."""
    # Prefer the values from where they were put back, which is before the loop moved them on.
    known = case.suspects.by_name | trials.as_repaired
    known |= repaired.suspects(Repaired) if repaired else {}
    members = [known[name] for name in unit]
    searched = [trials.as_repaired[name] for name in unit if name in trials.as_repaired]
    losses = [suspect.lost for suspect in searched if suspect.lost]
    one_stage = len({lost.stage for lost in losses}) == 1
    ranks = sorted({rank for member in members for rank in member.ranks})
    suspect = replace(members[0], lost=losses[0] if one_stage else None, ranks=ranks)
    if len(unit) == 1:
        return suspect
    names = (member.path.removeprefix(member.parent).lstrip(".") for member in members)
    what = f"{len(unit)} variables, tested as a group: {first_few(names, 3)}"
    return replace(suspect, path=suspect.parent, what=what)


def _generators_behind_fed_batches(case: Case, trials: Trials, least: frozenset[str]) -> list[str]:
    """Lost generators that choose the batches.

    The search misses them when it feeds the reference's batches to the resume, since they then
    have nothing left to do. So resume without feeding, once with each of them left out.
    """
    generators = case.suspects.generators
    missed = [name for name in generators if name not in least and _was_lost(name, trials)]
    if BATCH_ORDER not in least or not missed:
        return []
    everything = [*(least - {BATCH_ORDER}), *generators]
    repairs = [everything, everything]
    repairs += [[name for name in everything if name != left_out] for left_out in missed]
    complete, again, *without_each = _batches_with(case, repairs)
    if complete != again:
        return []  # the batches differ between any two resumes, so nothing can be blamed
    return [name for name, batches in zip(missed, without_each, strict=True) if batches != complete]


def _was_lost(generator: str, trials: Trials) -> bool:
    """Did it differ at the first repair of a run, before that run had drawn a batch?

    One that was restored correctly differs later too, but only because other batches were drawn.
    """
    for run in trials.runs.values():
        for first_repair, *_ in run.by_rank(Repaired).values():
            if any(suspect.name == generator for suspect in first_repair.suspects):
                return True
    return False


def _batches_with(case: Case, repairs: list[list[str]]) -> list[list[str]]:
    """For each set of suspects, the checksums of the first batches with that set put back."""
    purpose = "resuming, to see which generators the batches depend on"
    orders = []
    for names in repairs:
        plan = case.judge.adapted(case.aligned.repair_plan(names))
        updates = min(_SAMPLED_UPDATES, plan.baseline.updates)
        baseline = replace(plan.baseline, updates=updates, ends=False)
        orders.append(case.aligned.resume(purpose, replace(plan, baseline=baseline)))
    runs = case.aligned.launcher.run_all(orders)
    return [[update.batches for update in run.updates] for run in runs]
