"""Is --keep also enough for a job that ends at its save? The reference has trained on."""

from dataclasses import replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging.divergence import BitForBit, draws_differ
from trainmem.audit.outcome import AuditEvidence
from trainmem.audit.wording.advice import culprit_of
from trainmem.launch.budget import OutOfRuns, ran_out
from trainmem.launch.events import Compared
from trainmem.launch.runs import Run
from trainmem.state.decision import Evidence

_DRAWS_AFTER_ITS_SAVE = (
    "--keep is enough only if the job lives until the update after its save. The script draws "
    "random numbers in between, as an evaluation does. Evaluate first, and then save."
)


def check_ending(aligned: Aligned, resumed: Run, is_exact: bool) -> list[AuditEvidence]:
    """Resume once more, from only what was kept at the save itself."""
    judge = BitForBit(aligned.reference)
    has_no_later = is_exact and aligned.reference.ended
    enough = judge.early_stop() if has_no_later else _has_updated
    plan = replace(aligned.resume_plan(), ends_at_save=True)
    launcher = aligned.launcher
    try:
        run = launcher.run(
            aligned.resume("resuming as if the job had ended at its save", plan, enough)
        )
        if not has_no_later:  # the second training run has replaced what the first resume was given
            resumed = launcher.run(aligned.resume("resuming again", aligned.resume_plan(), enough))
    except OutOfRuns:
        return [Evidence("unknown", ran_out(launcher.budget, "an exit at the save was tried"))]
    known = resumed.suspects(Compared)
    generators = [
        suspect
        for name, suspect in run.suspects(Compared).items()
        if suspect.carrier == "rng"
        and name not in known
        and (suspect.reach or suspect.standing == "lost")
    ]
    if has_no_later:
        differs = judge.divergence(run) is not None
    else:
        first_updates = (resumed.updates[:1], run.updates[:1])
        differs = bool(generators) or not run.updates or any(map(draws_differ, *first_updates))
    if not differs:
        return []
    around = aligned.circumstances(run)
    culprits = [culprit_of(suspect, around, latent=True) for suspect in generators]
    culprits = [replace(c, fix="Evaluate first, and then save.", outlook="") for c in culprits]
    return [Evidence("unknown", _DRAWS_AFTER_ITS_SAVE, culprits)]


def _has_updated(run: Run) -> bool:
    return bool(run.updates)
