"""The further tests of --thorough: does saving change the run, and does a second resume work?"""

from dataclasses import replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.checks import NoSave
from trainmem.audit.judging.divergence import BitForBit, update_of
from trainmem.audit.one_save import audit_save
from trainmem.audit.outcome import Damage
from trainmem.audit.result import Audit
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.audit.wording.findings import in_words
from trainmem.launch.events import Synced, Undone
from trainmem.launch.plans import UndoneSavePlan
from trainmem.launch.runs import Run


def saving(aligned: Aligned, result: Audit, offset: int) -> Audit:
    """Train once more, undoing what the lines that save did to the live state."""
    reference = aligned.reference
    exact = BitForBit(reference)
    blocks = [sync.block for sync in reference.all(Synced) if sync.block]
    untested = "so the effect of the lines that save is untested."
    if aligned.interrupted:
        return result.with_note(f"The run was interrupted, {untested}")
    if result.verdict != "exact":
        return result.with_note(f"The runs do not agree bit for bit, {untested}")
    if not blocks:
        return result.with_note("The lines that save were not found, so their effect is untested.")

    def undo(only: str | None) -> Run:
        update = reference.sync.point.update
        plan = UndoneSavePlan(aligned.save, False, aligned.baseline, blocks[0], update, only)
        return aligned.train("training with the save's effects undone", plan, exact.early_stop())

    run = undo(None)
    if not run.first(Undone):
        return result.with_note(f"The save did not come again, {untested}")
    undone = list(run.suspects(Undone).values())
    if not (undone and (first := exact.divergence(run))):
        return replace(result, checked=[*result.checked, "Saving does not change the run."])
    guilty = undone if len(undone) == 1 else [s for s in undone if exact.divergence(undo(s.name))]
    circumstances = Circumstances(when="save", saved_at=aligned.saved_at)
    return replace(
        result,
        verdict="diverged",
        when="save",
        first_step=offset + update_of(reference.updates, first),
        differs=in_words(first.names),
        damage=Damage(),
        culprits=[
            culprit_of(suspect, suspect.carrier or "other", bool(guilty), circumstances)
            for suspect in guilty or undone
        ],
    )


def second_resume(aligned: Aligned, result: Audit) -> Audit:
    """The same audit, of a checkpoint that a resumed run wrote."""
    after = aligned.task.after if aligned.task.signal else 1
    task = replace(
        aligned.task, train=aligned.resume_command, start=aligned.checkpoint, after=after
    )
    try:
        second, *_ = audit_save(aligned.launcher, task, result.saved_after)
    except NoSave:
        note = "The resumed run does not save again, so no second resume was tested."
        return result.with_note(note)
    if second.restored == "yes":
        how = "is exact" if second.verdict == "exact" else "restores everything"
        checked = f"A second resume, after update {second.saved_after}, {how} too."
        return replace(result, checked=[*result.checked, checked])
    culprits = [replace(culprit, when="second resume") for culprit in second.culprits]
    return replace(second, when="second resume", culprits=culprits, checked=result.checked)
