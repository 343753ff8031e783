"""The further tests of --thorough: does saving change the run, and does a second resume work?"""

from dataclasses import replace

from trainmem.audit.judging.divergence import BitForBit, Divergence, update_of
from trainmem.audit.outcome import Culprit, Damage
from trainmem.audit.result import Audit
from trainmem.audit.running.alignment import Aligned, align
from trainmem.audit.running.checks import NoSave
from trainmem.audit.verdict import judge
from trainmem.script.events import Synced, Undone
from trainmem.script.protocol import Suspect


def saving(aligned: Aligned, result: Audit, offset: int) -> Audit:
    """Train once more, undoing what the lines that save did to the live state."""
    reference, exact = aligned.reference, BitForBit(aligned.reference)
    if result.verdict != "exact" or aligned.interrupted:
        why = (
            "The run was interrupted"
            if aligned.interrupted
            else "The runs do not agree bit for bit"
        )
        return _noted(result, f"{why}, so the effect of the lines that save is untested.")
    if not (block := next(filter(None, (sync.block for sync in reference.all(Synced))), None)):
        return _noted(result, "The lines that save were not found, so their effect is untested.")

    def undo(only: str | None) -> tuple[Divergence | None, list[Suspect] | None]:
        run = aligned.train(
            "training with the save's effects undone",
            exact.decided(),
            role="undone save",
            save_block=[*block, reference.sync.point.update],
            undo_only=only,
        )
        undone = list(run.suspects(Undone).values()) if run.first(Undone) else None
        return exact.divergence(run), undone

    first, undone = undo(None)
    if undone is None:
        return _noted(result, "The lines that save did not run again, so their effect is untested.")
    if not (first and undone):
        return replace(result, checked=[*result.checked, "Saving does not change the run."])
    guilty = undone if len(undone) == 1 else [each for each in undone if undo(each.name)[0]]
    return replace(
        result,
        verdict="diverged",
        when="save",
        first_step=offset + update_of(reference, first),
        differs=first.what,
        damage=Damage(),
        culprits=[
            Culprit.of(
                each, each.carrier or "other", bool(guilty), "save", saved_at=aligned.saved_at
            )
            for each in guilty or undone
        ],
    )


def second_resume(aligned: Aligned, result: Audit) -> Audit:
    """The same audit, of a checkpoint that a resumed run wrote."""
    train = aligned.task.resume.given(aligned.paths[aligned.path])
    after = aligned.task.after if aligned.task.signal else 1
    task = replace(aligned.task, train=train, start=aligned.saver.checkpoint, after=after)
    try:
        second = judge(*align(aligned.launcher, task), result.saved_after)
    except NoSave:
        return _noted(
            result, "The resumed run does not save again, so no second resume was tested."
        )
    if second.restored == "yes":
        how = "is exact" if second.verdict == "exact" else "restores everything"
        checked = f"A second resume, after update {second.saved_after}, {how} too."
        return replace(result, checked=[*result.checked, checked])
    culprits = [replace(each, when="second resume") for each in second.culprits]
    return replace(second, when="second resume", culprits=culprits, checked=result.checked)


def _noted(result: Audit, note: str) -> Audit:
    return replace(result, notes=[*result.notes, note])
