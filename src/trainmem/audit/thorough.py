"""The further tests of --thorough: does saving change the run, and does a second resume work?"""

from dataclasses import replace

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging.divergence import BitForBit, update_of
from trainmem.audit.one_save import audit_save
from trainmem.audit.outcome import AuditEvidence, Damage
from trainmem.audit.result import AuditResult
from trainmem.audit.unusable import NoSave
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.audit.wording.findings import in_words
from trainmem.launch.events import Synced, Undone
from trainmem.launch.plans import UndoneSavePlan
from trainmem.launch.runs import Run
from trainmem.state.decision import Evidence


def saving(aligned: Aligned, result: AuditResult, offset: int) -> AuditResult:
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
    around = Circumstances(when="save", saved_at=aligned.saved_at)
    culprits = [culprit_of(suspect, around, confirmed=bool(guilty)) for suspect in guilty or undone]
    result = replace(
        result,
        verdict="diverged",
        when="save",
        first_step=offset + update_of(reference.updates, first),
        differs=in_words(first.names),
        damage=Damage(),
    )
    # The resume has all that the save left. It is the save itself that keeps this from passing.
    return result.with_evidence([Evidence("yes", culprits=culprits)])


def second_resume(aligned: Aligned, result: AuditResult) -> AuditResult:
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
    if second.restored == result.restored:
        return result  # neither can be told, and the first says why
    evidence = list(map(_at_the_second_resume, second.evidence))
    return replace(second, when="second resume", evidence=evidence, checked=result.checked)


def _at_the_second_resume(evidence: AuditEvidence) -> AuditEvidence:
    culprits = [replace(culprit, when="second resume") for culprit in evidence.culprits]
    return replace(evidence, culprits=culprits)
