"""Audit a script that saves only at its end: compare the state at the save with that at the load.

No uninterrupted run goes on from there, so nothing can be proved, and the answer is never yes.
"""

import shutil
from dataclasses import replace

from trainmem.audit import checks
from trainmem.audit.alignment import Aligned, Task, written_files
from trainmem.audit.result import Audit
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.launch import failures, plans
from trainmem.launch.events import Compared, SaveFound, Synced
from trainmem.launch.launcher import Launcher, Order
from trainmem.launch.runs import Run
from trainmem.launch.suspect import Suspect
from trainmem.observe.places import Site
from trainmem.state.carriers import TABLE, WIRING

_NOT_CHECKED = (
    "The script saves only at its end, so no run goes on from there to compare with. The weights, "
    "buffers, optimizers, schedulers, scalers and averages all come back. Generators, the data's "
    "position and the script's own variables were not checked; save once during training for that."
)


def audit_at_the_load(launcher: Launcher, task: Task, error: checks.SavesLast) -> Audit:
    plan = plans.InterruptedPlan(plans.WhichSave(error.update), keep_checkpoint=False, signal=None)
    saver = launcher.run(Order("training, to its last save", task.train, task.start, plan))
    failures.finished(launcher, task.train, saver)
    shutil.copytree(launcher.dir, saver.checkpoint, symlinks=True)
    writes = saver.all(SaveFound)
    files = sorted({name for write in writes for name in written_files(saver.checkpoint, write)})
    if not files:
        raise error
    aligned = Aligned(launcher, task, saver, plan.save, files, writes[0].location)
    resumed = _resume(aligned, [])
    if sites := [site for sync in resumed.all(Synced) for site in sync.sites]:
        resumed = _resume(aligned, sites)  # now that its training passes are known
    if not (resumed.first(Compared) and resumed.files):
        raise checks.NoSave(f"{error} Or let the resume train on, to be audited at its load.")
    around = Circumstances(
        saved_at=aligned.saved_at,
        read_at=resumed.sync.location,
        world_size=resumed.world_size,
        latent=True,
    )
    lost = filter(_is_lost, resumed.suspects(Compared).values())
    result = Audit(
        verdict="exact",
        saved_after=error.update,
        files=resumed.files,
        compared=0,
        world_size=resumed.world_size,
        culprits=[
            culprit_of(suspect, suspect.carrier or "other", False, around) for suspect in lost
        ],
    )
    if result.culprits:
        return replace(result, verdict="diverged", restored="no", lost_at=error.update + 1)
    return replace(result, restored="unknown", reason=_NOT_CHECKED)


def _resume(aligned: Aligned, sites: list[Site]) -> Run:
    baseline = plans.Baseline(aligned.reference.folder, updates=1, ends=False)
    plan = plans.ResumePlan(baseline, [], sites, aligned.files_to_search())
    order = aligned.resume("resuming", plan, lambda run: run.on_all_ranks(Compared))
    run = aligned.launcher.run(order)
    failures.finished(aligned.launcher, aligned.task.resume, run)
    return run


def _is_lost(suspect: Suspect) -> bool:
    """Generators and counters move between a save and the next forward pass, so they show nothing.

    A loop may also set an optimizer's rate by hand there, so of a schedule only a scheduler counts.
    """
    if suspect.standing == "harmless" or suspect.is_variable or suspect.carrier is None:
        return False
    if suspect.carrier == WIRING:
        return suspect.link != "order"
    return suspect.in_scheduler or TABLE[suspect.carrier].is_learned
