"""Complete a result with what lies beyond the compared updates."""

from dataclasses import replace

from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.case import Case
from trainmem.audit.proving.latent import Schedules, standings
from trainmem.audit.proving.proof import Proof
from trainmem.audit.proving.search import names_of
from trainmem.audit.result import Audit
from trainmem.launch.events import Compared, Saved
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER, Suspect
from trainmem.report.text import first_few
from trainmem.state.divergence import WEIGHTS
from trainmem.state.fingerprint import Standing

SAVES_WITHIN_AN_UPDATE = (
    "The script saves between a forward pass and its optimizer step, so the two runs' states "
    "cannot be laid side by side. Save after the step, and audit again."
)


def with_latent(result: Audit, case: Case, proof: Proof, schedules: Schedules) -> Audit:
    """Add what is lost and has not acted yet. That includes what remains after the repairs."""
    agreeing = case.resumed if result.restored == "yes" else proof.repaired
    if agreeing is None or case.aligned.reference.sync.point.within_update:
        return result
    judged = standings(case.aligned.reference, agreeing, schedules)
    blamed = set(names_of(proof.repairs.values()))
    judged = [pair for pair in judged if not _follows_from(pair[0], blamed)]
    lost = [suspect for suspect, standing in judged if standing == "lost"]
    doubtful = [suspect for suspect, standing in judged if standing == "open"]
    if result.restored == "yes" and not lost:
        lost = [_schedule_that_parts(path) for path in schedules.differing]
    culprits = [_culprit(case, suspect) for suspect in _outermost(lost + doubtful)]
    result = replace(result, culprits=[*result.culprits, *culprits])
    if result.restored != "yes":
        return result
    if lost:
        return replace(result, restored="no")
    if doubtful:
        paths = first_few((suspect.path for suspect in doubtful), 3)
        reason = (
            f"The compared updates agree, but the load does not restore {paths}, which training "
            "reads later. Save and restore it, or set it anew before it is read."
        )
        return replace(result, restored="unknown", reason=reason)
    return replace(result, without_effect=_without_effect(case, judged))


def _follows_from(suspect: Suspect, blamed: set[str]) -> bool:
    """With the batches fed, whatever chose them still differs, and is the same fault."""
    chooses_batches = suspect.carrier == "rng" or (
        suspect.carrier is None
        and not (suspect.reach and suspect.reach.sink in ("save", "schedule"))
    )
    return suspect.name in blamed or (BATCH_ORDER in blamed and chooses_batches)


def _outermost(suspects: list[Suspect]) -> list[Suspect]:
    """An object and a part of it are one cause."""
    owners = tuple(f"{suspect.owner}." for suspect in suspects if suspect.carrier)
    return [suspect for suspect in suspects if not suspect.owner.startswith(owners)]


def _schedule_that_parts(path: str) -> Suspect:
    what = "the rates that it gives when it is run ahead"
    return Suspect(f"schedule:{path}", "schedule", path, what, "", "some rates", "other rates")


def _culprit(case: Case, suspect: Suspect) -> Culprit:
    # Only the plain resume has looked for it in the checkpoint.
    searched = case.resumed.suspects(Compared).get(suspect.name, suspect)
    in_schedule = suspect.reach is not None and suspect.reach.sink == "schedule"
    carrier = suspect.carrier or ("schedule" if in_schedule else "other")
    return case.culprit(replace(suspect, lost=searched.lost), carrier, confirmed=False, latent=True)


def _without_effect(case: Case, judged: list[tuple[Suspect, Standing]]) -> list[Culprit]:
    """Timers, meters and generators that nothing ever drew from are not worth a line."""
    listed = [s for s, _ in judged if s.name in case.suspects.typed and s.standing != "harmless"]
    return [case.culprit(s, s.carrier or "other", confirmed=False) for s in listed]


def with_doubts(result: Audit, reference: Run, resumed: Run, repeat: Run | None) -> Audit:
    """Take back a yes that rests on nothing, or that the files contradict."""
    if result.restored != "yes":
        return result
    if reference.sync.point.within_update and not reference.ended:
        return replace(result, restored="unknown", reason=SAVES_WITHIN_AN_UPDATE)
    reason = _nothing_moved(reference) or (repeat and _other_files(reference, resumed, repeat))
    return replace(result, restored="unknown", reason=reason) if reason else result


def _nothing_moved(reference: Run) -> str:
    updates = reference.early[-1:] + reference.updates
    if len({update.checksums[WEIGHTS] for update in updates}) > 1:
        return ""
    return (
        "No weight was seen to move after the save, so agreement shows nothing. If the rate is 0 "
        "or a scaler skips those updates, compare more with --steps, or audit a later save with "
        "--after."
    )


def _other_files(reference: Run, resumed: Run, repeat: Run) -> str:
    if not len(reference.updates) == len(resumed.updates) == len(repeat.updates):
        return ""
    right = _saves(reference)
    if right != _saves(repeat):
        return ""  # it saves by the clock, or by a noisy score
    if not (differing := sorted(right ^ _saves(resumed))):
        return ""
    made, name = differing[0]
    writer = "uninterrupted" if differing[0] in right else "resumed"
    return (
        f"Training goes on alike, but only the {writer} run writes {name} after update "
        f"{reference.sync.point.update + made}. Restore whatever decides on that save."
    )


def _saves(run: Run) -> set[tuple[int, str]]:
    """Each checkpoint file, with the number of updates between the sync point and its save."""
    start = run.sync.point.update
    last = run.updates[-1].update + run.ended  # a run that is stopped does not report its last
    return {
        (save.update - start, name)
        for save in run.all(Saved)
        if start < save.update < last
        for name in save.files
    }
