"""Get a reference and a resume that start from the same save."""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmem.audit.judging.divergence import Unrepeated
from trainmem.audit.running import checks
from trainmem.audit.running.commands import Command
from trainmem.audit.running.launcher import Launcher, Order
from trainmem.audit.running.runs import Run
from trainmem.checkpoints.formats import is_checkpoint
from trainmem.errors import InputError
from trainmem.script.events import Saved, SaveFound, Synced
from trainmem.script.protocol import Line

_ATTEMPTS = 3


@dataclass(frozen=True)
class Task:
    train: Command
    resume: Command
    start: Path | None  # what {dir} holds when training starts
    after: int
    steps: int | None
    signal: int | None = None


@dataclass(frozen=True)
class Aligned:
    launcher: Launcher
    task: Task
    reference: Run
    training: dict[str, Any]  # the settings that bring a training run to the audited save
    found: SaveFound | None = None  # if an earlier run had to find that save
    interrupted: Run | None = None  # the run that wrote it on a signal
    path: int = 0  # which of `paths` stands for {checkpoint}
    further: dict[str, Any] = field(default_factory=dict)  # settings for every resume

    @property
    def saver(self) -> Run:
        return self.interrupted or self.reference

    @property
    def saved_at(self) -> str | None:
        return self.found.location if self.found else self.reference.sync.location

    @property
    def paths(self) -> list[str]:
        """What {checkpoint} may stand for, the likeliest first."""
        files = self.saver.files
        sizes = {name: (self.saver.checkpoint / name).stat().st_size for name in files}
        largest = max(reversed(files), key=sizes.__getitem__)
        folder = os.path.commonpath([str(Path(name).parent) for name in files]) or "."
        parts = len(files) > 1 and len(set(sizes.values())) > 1 and folder != "."
        return [folder, largest] if parts or files[0].endswith(".metadata") else [largest, folder]

    @property
    def _against_reference(self) -> dict[str, Any]:
        reference = self.reference
        return {
            "reference": reference.folder,
            "limit": len(reference.updates),
            "ends": reference.ended,
        }

    def resume(self, purpose: str, *enough: Any, **settings: Any) -> Order:
        syncs = self.reference.all(Synced)
        planned = {
            "role": "repair",
            "functions": sorted({function for sync in syncs for function, *_ in sync.lines}),
            "sites": [site for sync in syncs for site in sync.sites],
            **self._against_reference,
            **self.further,
        }
        planned["limit"] += self.reference.sync.point.within_update  # which a resume does again
        command = self.task.resume.given(self.paths[self.path])
        return Order(purpose, command, self.saver.checkpoint, planned | settings, *enough)

    def train(self, purpose: str, *enough: Any, **settings: Any) -> Run:
        settings = {**self.training, **self._against_reference, **settings}
        settings["keep_checkpoint"] = settings.get("keep_details", False) and not self.interrupted
        order = Order(purpose, self.task.train, self.task.start, settings, *enough)
        run = self.launcher.run(order)
        checks.finished(self.launcher, self.task.train, run)
        return run


def merge_lines(reference: Run, resumed: Run) -> tuple[dict[str, Line], dict[str, Line]]:
    """In each run and rank, the line from which both go the same way to their next update."""
    ours, theirs = {}, {}
    for rank, (sync, *_) in reference.by_rank(Synced).items():
        backwards = reversed(sync.lines), reversed(resumed.by_rank(Synced)[rank][0].lines)
        for first, second in zip(*backwards, strict=False):
            if first[:2] != second[:2]:
                break
            ours[str(rank)], theirs[str(rank)] = first, second
    return ours, theirs


def align(launcher: Launcher, task: Task) -> tuple[Aligned, Run]:
    """If the resume does not read the first save, move on to one that it can read."""
    after = task.after
    for attempts_left in reversed(range(_ATTEMPTS)):
        aligned = _interrupt(launcher, task) if task.signal else _train(launcher, task, after)
        aligned, resumed = _resume(aligned)
        better = None if task.signal else _better_save(aligned.reference, resumed)
        if better is None or not attempts_left:
            break
        after = better
    checks.resume(launcher, task.resume, aligned.reference, resumed)
    return aligned, resumed


def _resume(aligned: Aligned) -> tuple[Aligned, Run]:
    def attempt(one: Aligned) -> Run:
        return one.launcher.run(one.resume("resuming", _has_read_nothing, role="resume"))

    resumed = attempt(aligned)
    if aligned.task.resume.takes_checkpoint and not resumed.updates:
        other = replace(aligned, path=1)  # the folder in place of the file, or the reverse
        if (second := attempt(other)).updates:
            return other, second
    return aligned, resumed


def _has_read_nothing(run: Run) -> bool:
    return run.on_all_ranks(Synced) and not run.files


def _reference(launcher: Launcher, task: Task, purpose: str, **settings: Any) -> Run:
    settings = {"steps": task.steps, "keep_checkpoint": True, **settings}
    run = launcher.run(Order(purpose, task.train, task.start, settings))
    checks.finished(launcher, task.train, run)
    return run


def _train(launcher: Launcher, task: Task, after: int) -> Aligned:
    training: dict[str, Any] = {"after": after}
    run = _reference(launcher, task, "training", **training)
    if found := run.first(SaveFound):
        training = {"after": found.point.update, "save_point": found.point}
        run = _reference(launcher, task, "training again, now that the save is known", **training)
    checks.reference(task.train, task.after, run)
    if run.sync.point.within_update and run.sync.new_site:
        # After the save it trained from another line, or in another mode, than ever before.
        training["sites"] = run.sync.sites
        run = _reference(launcher, task, "training again, now that its loop is known", **training)
        checks.reference(task.train, task.after, run)
    if found and found.point.trigger:
        launcher.notes[
            "The checkpoint is written in the background. It was taken to hold the state after "
            f"update {found.point.update}, and a writing thread was held back for one update, as a "
            "slow disk would hold it."
        ] = None
    return Aligned(launcher, task, run, training, found)


def _interrupt(launcher: Launcher, task: Task) -> Aligned:
    """The run that saves on a signal ends there, so another one has to go on in its place."""
    settings = {"role": "interrupted", "after": task.after, "signal": task.signal}
    cut = launcher.run(Order("training, until the signal", task.train, task.start, settings))
    checks.finished(launcher, task.train, replace(cut, status=None))
    shutil.copytree(launcher.dir, cut.checkpoint, symlinks=True)
    saves = [each for each in cut.all(SaveFound) if _files(cut.checkpoint, each)]
    if not saves:
        checks.fail(
            "The train command wrote no checkpoint under {dir} after the signal, which was due "
            f"at update {task.after}; check that it gets that far, and that it handles the signal.",
            cut,
        )
    found = min(saves, key=lambda each: (each.point.update, each.point.passes))
    cut.files = sorted({name for each in saves for name in _files(cut.checkpoint, each)})
    point = replace(found.point, trigger=None)
    training: dict[str, Any] = {"after": point.update, "save_point": point}
    run = _reference(launcher, task, "training, uninterrupted", keep_checkpoint=False, **training)
    if unrepeated := Unrepeated(cut)(run):
        drawn = [
            (a.batches, a.rng) != (b.batches, b.rng)
            for a, b in zip(cut.early, run.early, strict=False)
        ]
        if unrepeated[1] == ("initial weights",) or any(drawn):
            raise InputError(
                "With --signal the audit needs two training runs that draw the same random "
                "numbers, and these do not; seed the script, or pass --seed."
            )
        training["graft"] = cut.folder
        purpose = "training, uninterrupted, from the interrupted run's weights"
        run = _reference(launcher, task, purpose, keep_checkpoint=False, **training)
    run.files = cut.files
    checks.reference(task.train, task.after, run)
    return Aligned(launcher, task, run, training, found, cut)


def _files(folder: Path, save: SaveFound) -> list[str]:
    written = [folder / name for name in save.files]
    paths = [*written, *(file for path in written if path != folder for file in path.rglob("*"))]
    return [str(p.relative_to(folder)) for p in paths if is_checkpoint(p) and not p.is_symlink()]


def _better_save(reference: Run, resumed: Run) -> int | None:
    if checks.read_audited_save(reference, resumed):
        return None
    audited, read = reference.sync.point.update, set(resumed.files)
    saves = sorted((save for save in reference.all(Saved) if save.update), key=lambda s: s.update)
    later = [save for save in saves if save.update > audited]
    if read:
        earlier = [save for save in reversed(saves) if save.update < audited]
        fitting = [save for save in later + earlier if read & set(save.files)]
    else:
        fitting = [save for save in later if _kinds(save.files) - _kinds(reference.files)]
    if reference.ended:
        fitting = [save for save in fitting if save.update < reference.updates[-1].update]
    return fitting[0].update if fitting else None


def _kinds(files: list[str]) -> set[str]:
    return {"".join(c for c in name if not c.isdigit()) for name in files}
