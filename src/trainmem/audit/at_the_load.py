"""Audit a script that saves only at its end: compare the state at the save and at the load."""

import shutil

from trainmem.audit import checks, unusable
from trainmem.audit.alignment import Aligned, Task, written_files
from trainmem.audit.result import AuditResult
from trainmem.launch import failures, plans
from trainmem.launch.events import Compared, SaveFound, Synced
from trainmem.launch.launcher import Launcher, Order
from trainmem.launch.runs import Run
from trainmem.observe.places import Site


def audit_at_the_load(launcher: Launcher, task: Task, error: unusable.SavesLast) -> AuditResult:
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
        raise unusable.NoSave(f"{error} Or let the resume train on, to be audited at its load.")
    return AuditResult(
        verdict=None,
        saved_after=error.update,
        files=resumed.files,
        compared=0,
        world_size=resumed.world_size,
        evidence=checks.at_the_load(resumed, aligned.circumstances(resumed)),
    )


def _resume(aligned: Aligned, sites: list[Site]) -> Run:
    baseline = plans.Baseline(aligned.reference.folder, updates=1, ends=False)
    plan = plans.ResumePlan(baseline, [], sites, aligned.files_to_search())
    order = aligned.resume("resuming", plan, lambda run: run.on_all_ranks(Compared))
    run = aligned.launcher.run(order)
    failures.finished(aligned.launcher, aligned.task.resume, run)
    return run
