"""Get a reference and a resume that start from the same save."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmem.audit import unusable
from trainmem.audit.judging.divergence import INITIAL_WEIGHTS, Unrepeated, draws_differ
from trainmem.audit.wording.advice import Circumstances
from trainmem.audit.wrong_save import ReadsAnOlderSave, WrongSave, passed_over, series
from trainmem.errors import InputError
from trainmem.launch import failures, plans
from trainmem.launch.commands import Command
from trainmem.launch.events import (
    Discarded,
    Joined,
    Kept,
    NotFollowed,
    ReadLate,
    Saved,
    SaveFound,
    Synced,
)
from trainmem.launch.launcher import Launcher, Order, to_the_end
from trainmem.launch.process.copies import kind_of
from trainmem.launch.runs import Run
from trainmem.observe.places import Line, Location, Site
from trainmem.state.checkpoints.formats import is_checkpoint

log = logging.getLogger(__name__)
_ATTEMPTS = 3  # at finding the save that the resume reads; a script seldom has more kinds
_MOST_WARM_UP_UPDATES = 16  # before a load, as for the capture of a CUDA graph


class OtherLayout(Exception):
    """The resume has other ranks or another micro-batch, though nobody said so."""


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
    """A reference, and all that it takes to make further runs that compare with it."""

    launcher: Launcher
    task: Task
    reference: Run
    save: plans.WhichSave
    files: list[str]  # that the audited save wrote
    saved_at: Location | None  # the user's line that wrote them
    interrupted: Run | None = None  # the run that wrote them on a signal
    read: list[str] = field(default_factory=list)  # the files that the resume reads
    wrong_save: WrongSave | None = None  # what a resume picks once there are later saves
    resume_sites: list[Site] = field(default_factory=list)  # from which only a resume trains
    warm_up: int = 0  # a resume's module calls before it trains
    is_followable: bool = True  # if not, no further resume spends its time on the source
    second_choice: bool = False  # whether {checkpoint} stands for the less likely path
    details: str = ""  # the folder of the run that kept what repairs need
    merge_lines: plans.MergeLines = field(default_factory=list)  # in a resume

    @property
    def checkpoint(self) -> Path:
        """The copy of {dir} at the audited save."""
        return (self.interrupted or self.reference).checkpoint

    @property
    def resume_command(self) -> Command:
        if not self.task.resume.takes_checkpoint:
            return self.task.resume
        return self.task.resume.with_checkpoint(self.checkpoint_name)

    @property
    def checkpoint_name(self) -> str:
        """What {checkpoint} stands for: the save's largest file, or its folder."""
        sizes = {name: (self.checkpoint / name).stat().st_size for name in self.files}
        largest = max(reversed(self.files), key=sizes.__getitem__)
        folder = os.path.commonpath([str(Path(name).parent) for name in self.files]) or "."
        has_parts = len(set(sizes.values())) > 1 and folder != "."
        folder_first = has_parts or self.files[0].endswith(".metadata")
        return folder if folder_first != self.second_choice else largest

    @property
    def baseline(self) -> plans.Baseline:
        reference = self.reference
        updates = len(reference.updates)
        baseline = plans.Baseline(reference.folder, updates, reference.ended, self.warm_up)
        return baseline if self.is_followable else replace(baseline, flow_seconds=0)

    def resuming_fields(self) -> tuple[plans.Baseline, list[str], list[Site], list[str]]:
        syncs = self.reference.all(Synced)
        # A save within an update holds the state from before it, so a resume does it again.
        updates = self.baseline.updates + self.reference.sync.point.within_update
        functions = sorted({line.function for sync in syncs for line in sync.lines})
        sites = [site for sync in syncs for site in sync.sites] + self.resume_sites
        return replace(self.baseline, updates=updates), functions, sites, self.files_to_search()

    def files_to_search(self) -> list[str]:
        """The audited save's files, with the small ones in which scripts keep their counters."""
        files = {self.checkpoint / name for name in (*self.files, *self.read)}
        for folder in {file.parent for file in files}:
            # At the top of the output folder, text files are logs and settings.
            suffixes = ("json",) if folder == self.checkpoint else ("json", "txt", "yaml", "yml")
            files.update(file for suffix in suffixes for file in folder.glob(f"*.{suffix}"))
        return sorted(str(file) for file in files if file.suffix != ".distcp")

    def circumstances(self, resumed: Run) -> Circumstances:
        """What the advice on a culprit of this resume depends on."""
        kept = self.reference.first(Kept)
        return Circumstances(
            loader=kept.loader if kept else None,
            saved_at=self.saved_at,
            read_at=resumed.sync.location,
            in_background=bool(self.save.point and self.save.point.trigger),
            world_size=resumed.world_size,
        )

    def resume_plan(self) -> plans.ResumePlan:
        return plans.ResumePlan(*self.resuming_fields())

    def repair_plan(self, suspects: Iterable[str] = ()) -> plans.RepairPlan:
        return plans.RepairPlan(
            *self.resuming_fields(), self.details, self.merge_lines, list(suspects)
        )

    def resume(
        self, purpose: str, plan: plans.ResumingPlan, enough: Callable[[Run], bool] = to_the_end
    ) -> Order:
        return Order(purpose, self.resume_command, self.checkpoint, plan, enough)

    def train(self, purpose: str, plan: plans.TrainingPlan, enough: Callable[[Run], bool]) -> Run:
        run = self.launcher.run(Order(purpose, self.task.train, self.task.start, plan, enough))
        failures.finished(self.launcher, self.task.train, run)
        return run

    def with_reference(self, run: Run) -> "Aligned":
        files = self.files if self.interrupted else run.files or self.files
        return replace(self, reference=run, files=files)


def merge_lines(reference: Run, resumed: Run) -> tuple[plans.MergeLines, plans.MergeLines]:
    """In each run and rank, the line from which both go the same way to their next update."""
    syncs = zip(reference.all(Synced), resumed.all(Synced), strict=True)
    pairs = [_merge_line(first.lines, second.lines) for first, second in syncs]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _merge_line(in_training: list[Line], in_resume: list[Line]) -> tuple[Line | None, Line | None]:
    earliest: tuple[Line | None, Line | None] = (None, None)
    for first, second in zip(reversed(in_training), reversed(in_resume), strict=False):
        if (first.function, first.number) != (second.function, second.number):
            break
        earliest = (first, second)
    return earliest


def align(launcher: Launcher, task: Task) -> tuple[Aligned, Run]:
    """If the resume does not read the first save, move on to one that it can read."""
    after = task.after
    for attempts_left in reversed(range(_ATTEMPTS)):
        aligned = _interrupt(launcher, task) if task.signal else _train(launcher, task, after)
        aligned = replace(aligned, wrong_save=_choice_among_later_saves(aligned))
        aligned, resumed = _resume(aligned)
        _check_choice(aligned, resumed)
        log.debug("The save wrote %s, and the resume read %s.", aligned.files, resumed.files)
        better = None if task.signal else _better_save(aligned, resumed)
        if better is None or not attempts_left:
            break
        log.debug("So the save after update %d is audited in its place.", better)
        after = better
    unusable.check_resume(launcher, task.resume, aligned.reference, aligned.files, resumed)
    is_followable = resumed.first(NotFollowed) is None
    return replace(aligned, read=resumed.files, is_followable=is_followable), resumed


def _check_choice(aligned: Aligned, resumed: Run) -> None:
    files = (path for path in aligned.checkpoint.rglob("*") if not path.is_symlink())
    older = {str(path.relative_to(aligned.checkpoint)) for path in files} - set(aligned.files)
    audited = Saved(aligned.reference.sync.point.update, aligned.files)
    if wrong := passed_over(audited, older, aligned.task.resume, resumed):
        raise ReadsAnOlderSave(wrong, aligned.reference.world_size)


def _choice_among_later_saves(aligned: Aligned) -> WrongSave | None:
    """Resume from the folder that the reference has just left, if that has several saves."""
    launcher = aligned.launcher
    if aligned.task.signal or aligned.task.resume.takes_checkpoint:
        return None
    *earlier, newest = series(aligned.reference, aligned.files, launcher.dir) or [Saved(0, [])]
    older = {name for save in earlier for name in save.files} - set(newest.files)
    if not older or newest.update == aligned.reference.sync.point.update:
        return None
    plan = plans.ChoicePlan(*aligned.resuming_fields())
    purpose = "resuming among several saves, to see which it picks"
    run = launcher.run(Order(purpose, aligned.task.resume, launcher.dir, plan, _has_loaded))
    return passed_over(newest, older, aligned.task.resume, run)


def _has_loaded(run: Run) -> bool:
    return run.on_all_ranks(Synced)


def _has_other_ranks(aligned: Aligned, run: Run) -> bool:
    if aligned.launcher.options.resize or not run.first(Joined):
        return False
    return run.world_size != aligned.reference.world_size


def _has_other_passes(aligned: Aligned, run: Run) -> bool:
    """Does every update accumulate another number of micro-batches than every one before?"""
    reference = aligned.reference
    before = {update.passes for update in (*reference.early, *reference.updates)}
    after = {update.passes for update in run.updates}
    is_steady = len(before) == len(after) == 1 and len(run.updates) > 1
    return is_steady and before != after and not aligned.launcher.options.resize


def _warm_up_after_the_load(reference: Run, resumed: Run) -> int:
    """Its module calls. An update itself may drop gradients too, as SAM's does."""
    in_an_update = len(reference.by_rank(Discarded).get(0, []))
    discarded = resumed.by_rank(Discarded).get(0, [])
    extra = len(discarded) - in_an_update
    return discarded[extra - 1].module_calls if extra > 0 else 0


def _resume(aligned: Aligned) -> tuple[Aligned, Run]:
    def has_read_nothing(run: Run) -> bool:
        if _has_loaded(run) and not run.files:
            return bool(run.first(ReadLate)) or len(run.updates) > _MOST_WARM_UP_UPDATES
        return _has_other_ranks(aligned, run)

    def attempt(choice: Aligned) -> Run:
        run = choice.launcher.run(choice.resume("resuming", choice.resume_plan(), has_read_nothing))
        if _has_other_ranks(aligned, run) or _has_other_passes(aligned, run):
            raise OtherLayout
        return run

    resumed = attempt(aligned)
    if not resumed.files and (late := resumed.first(ReadLate)):
        log.debug("The resume warms up before its load.")
        aligned = replace(aligned, warm_up=late.module_calls)
        resumed = attempt(aligned)
    if sites := [site for sync in resumed.all(Synced) if sync.new_site for site in sync.sites]:
        log.debug("The resume trains from other lines, or in another mode: %s", sites)
        aligned = replace(aligned, resume_sites=sites)
        resumed = attempt(aligned)
    if warm_up := _warm_up_after_the_load(aligned.reference, resumed):
        log.debug("The resume warms up after its load.")
        aligned = replace(aligned, warm_up=warm_up)
        resumed = attempt(aligned)
    if aligned.task.resume.takes_checkpoint and not resumed.updates:
        other = replace(aligned, second_choice=True)
        if (second := attempt(other)).updates:
            return other, second
    return aligned, resumed


def _reference(launcher: Launcher, task: Task, purpose: str, save: plans.WhichSave) -> Run:
    plan = plans.ReferencePlan(save, keep_checkpoint=not task.signal, steps=task.steps)
    run = launcher.run(Order(purpose, task.train, task.start, plan))
    failures.finished(launcher, task.train, run)
    return run


def _train(launcher: Launcher, task: Task, after: int) -> Aligned:
    save = plans.WhichSave(after)
    run = _reference(launcher, task, "training", save)
    if found_late := run.first(SaveFound):
        save = plans.WhichSave(found_late.point.update, found_late.point)
        run = _reference(launcher, task, "training again, now that the save is known", save)
    unusable.check_reference(launcher, task.train, task.after, run, run.files)
    if run.sync.point.within_update and run.sync.new_site:
        # After the save it trained from another line, or in another mode, than ever before.
        save = replace(save, sites=run.sync.sites)
        run = _reference(launcher, task, "training again, now that its loop is known", save)
        unusable.check_reference(launcher, task.train, task.after, run, run.files)
    if run.world_size > 1:
        save = replace(save, after=run.sync.point.update, point=run.sync.point)
    return Aligned(launcher, task, run, save, run.files, (found_late or run.sync).location)


def _interrupt(launcher: Launcher, task: Task) -> Aligned:
    """The run that saves on a signal ends there, so another one has to go on in its place."""
    assert task.signal
    plan = plans.InterruptedPlan(plans.WhichSave(task.after), False, task.signal)
    cut = launcher.run(Order("training, until the signal", task.train, task.start, plan))
    failures.finished(launcher, task.train, replace(cut, status=None))
    shutil.copytree(launcher.dir, cut.checkpoint, symlinks=True)
    writes = [write for write in cut.all(SaveFound) if written_files(cut.checkpoint, write)]
    if not writes:
        failures.fail(
            "The train command wrote no checkpoint under {dir} after the signal, which was due "
            f"at update {task.after}; check that it gets that far, and that it handles the signal.",
            cut,
        )
    first = min(writes, key=lambda write: (write.point.update, write.point.passes))
    files = sorted({name for write in writes for name in written_files(cut.checkpoint, write)})
    save = plans.WhichSave(first.point.update, replace(first.point, trigger=None))
    run = _reference(launcher, task, "training, uninterrupted", save)
    if unrepeated := Unrepeated(cut)(run):
        if unrepeated.names == (INITIAL_WEIGHTS,) or any(map(draws_differ, cut.early, run.early)):
            raise InputError(
                "With --signal the audit needs two training runs that draw the same random "
                "numbers, and these do not; seed the script, or pass --seed."
            )
        save = replace(save, graft=cut.folder)
        purpose = "training, uninterrupted, from the interrupted run's weights"
        run = _reference(launcher, task, purpose, save)
    unusable.check_reference(launcher, task.train, task.after, run, files)
    return Aligned(launcher, task, run, save, files, first.location, interrupted=cut)


def written_files(folder: Path, save: SaveFound) -> list[str]:
    written = [folder / name for name in save.files]
    paths = [*written, *(file for path in written if path != folder for file in path.rglob("*"))]
    return [str(p.relative_to(folder)) for p in paths if is_checkpoint(p) and not p.is_symlink()]


def _better_save(aligned: Aligned, resumed: Run) -> int | None:
    """The update of a save that writes what the resume looks for."""
    reference = aligned.reference
    if unusable.read_audited_save(reference, aligned.files, resumed):
        return None
    audited = reference.sync.point.update
    saves = sorted((save for save in reference.all(Saved) if save.update), key=lambda s: s.update)
    later = [save for save in saves if save.update > audited]
    if read := set(resumed.files):
        earlier = [save for save in reversed(saves) if save.update < audited]
        fitting = [save for save in later + earlier if read & set(save.files)]
    else:
        kinds = set(map(kind_of, aligned.files))
        fitting = [save for save in later if set(map(kind_of, save.files)) - kinds]
    if reference.ended:
        fitting = [save for save in fitting if save.update < reference.updates[-1].step]
    return fitting[0].update if fitting else None
