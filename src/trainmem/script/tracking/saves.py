"""In a training run: which files are checkpoints, and which forward pass follows the audited save.

A save by the one thread that trains is found as it happens. One in the background is seen too late
for a snapshot, and a rank that writes nothing does not see one at all. Then this run only locates
the save, and a second run takes the snapshot there.

The first training forward pass after the save is the *sync point*, where runs are compared. It has
nothing to do with DDP's or CUDA's synchronisation.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmem.checkpoints.formats import is_checkpoint
from trainmem.observe.discovery.access_paths import users_line
from trainmem.observe.tracking.lines import Tracer
from trainmem.observe.tracking.save_block import SaveBlock
from trainmem.script.events import Holding, Saved, SaveFound, StoppedEarly, Synced
from trainmem.script.process.identity import Process
from trainmem.script.protocol import COPIED, SAVE_BEGAN, SavePoint
from trainmem.script.tracking.background import BackgroundSaves
from trainmem.script.tracking.checkpoints import CheckpointTracker
from trainmem.script.tracking.updates import UpdateTracker


class SaveTracker(CheckpointTracker):
    def __init__(self, process: Process, updates: UpdateTracker, tracer: Tracer) -> None:
        super().__init__(process, updates, tracer)
        self.background = BackgroundSaves(process)
        self.writing, self.writing_later = self.background.writing, self.background.writing_later
        self.on_own_write: Callable[[SavePoint, Path], None] = lambda point, path: None
        # The paths written since the last forward pass, each with the source line that wrote it.
        self._touched: dict[Path, str | None] = {}
        self._files: list[str] = []
        self._location: str | None = None
        self._block = SaveBlock()
        self._stepped_since = False  # did an optimizer step between the save and the next pass?
        self._copied = not self.plan.keep_checkpoint

    @property
    def _here(self) -> SavePoint:
        return SavePoint(self.updates.count, self.updates.passes, self._stepped_since)

    @property
    def _awaiting_save(self) -> bool:
        return not self.updates.synced and self.updates.count >= self.plan.after

    def on_write(self, path: Path) -> None:
        process = self.process
        if process.nesting.in_watcher:
            return
        elsewhere = process.trainer is None or not process.is_trainer()
        if elsewhere and self.background.on_write(path):
            return
        with process.unwatched():
            self._touched.setdefault(path, users_line() if self._awaiting_save else None)
            self.on_own_write(self._here, path)
            if (
                self._awaiting_save and not self.plan.save_block
            ):  # a run that undoes a save traces itself
                self._block.see_write(path)
                self.tracer.start()

    def on_call(self, kind: str) -> None:
        """The training thread does something that may begin a save in the background."""
        process, planned = self.process, self.plan.save_point
        if process.nesting.inside or not (process.trainer and process.is_trainer()):
            return
        if self._awaiting_save:
            self.background.on_call(kind, self._here)
        elif self.updates.synced and planned and kind == planned.trigger:
            with process.unwatched():
                self._hold()  # the next save begins

    def on_step(self, number: int) -> None:
        if number == 1:
            self._report()  # a save from before training is never the one to audit
        elif self._touched and self._pending():
            self._stepped_since = True
        planned = self.plan.save_point
        if planned and number == planned.update:
            self.plan.file(SAVE_BEGAN).touch()
            if not self.plan.save_block:
                self.tracer.start()
            self.background.delay(planned.trigger is not None)

    def has_just_saved(self) -> bool:
        return bool(self._touched and self._pending())

    def _pending(self) -> list[Path]:
        # A folder that was made, or renamed into place, stands for the files in it.
        folders = [path for path in self._touched if path.is_dir() and not path.is_symlink()]
        files = {*self._touched, *(path for folder in folders for path in folder.rglob("*"))}
        own = files - self.background.paths
        return sorted(path for path in own if is_checkpoint(path) and not path.is_symlink())

    def _report(self) -> list[str]:
        paths = self._pending() if self._touched else []
        lines = [line for path, line in self._touched.items() if path in paths]
        self._location = next(filter(None, [*lines, *self._touched.values()]), None)
        self._touched = {}
        if files := [self.name(path) for path in paths]:
            self.process.channel.send(Saved(self.updates.count, files))
        return files

    def is_sync_point(self) -> bool:
        if self.updates.synced:
            self.background.on_pass(self.updates.count)
            if self._touched:
                self._report()
            return False
        self._files = self._report()
        if planned := self.plan.save_point:
            return (self._here.update, self._here.passes) >= (planned.update, planned.passes)
        if self._files and self._awaiting_save:
            if self.plan.signal or self.process.world_size > 1:
                self._found(self._here, self._files, self._location)
            return True
        self._look_in_background()
        self.tracer.stop()
        self._block, self._stepped_since = SaveBlock(), False
        return False

    def _look_in_background(self) -> None:
        if self._awaiting_save and (found := self.background.found()):
            point, paths, location = found
            self._found(point, [self.name(path) for path in paths], location)

    def _found(self, point: SavePoint, files: list[str], location: str | None) -> None:
        block = None if point.trigger else self._located_block()
        self.process.channel.send(SaveFound(point, files, location, block))
        self.process.channel.halt(StoppedEarly())

    def _located_block(self) -> list[Any] | None:
        return self._block.locate({Path(self.plan.dir, name) for name in self._files})

    def sync(self) -> Synced:
        updates = self.updates
        return Synced(
            self.plan.save_point or self._here,
            self._files,
            self._location,
            self.tracer.stop(),
            updates.sites,
            len(updates.sites) > updates.sites_at_step,
            self._located_block(),
        )

    def after_sync(self) -> None:
        planned = self.plan.save_point
        if not (planned and planned.trigger):
            self._hold()

    def _hold(self) -> None:
        """Wait until the audit has copied the checkpoint. No other rank is involved."""
        if self._copied:
            return
        self._copied = True
        self.background.wait()
        self.process.channel.send(Holding())
        while not self.plan.file(COPIED).exists():
            time.sleep(0.005)

    def at_exit(self) -> None:
        self._report()
        if self._awaiting_save and not self.plan.save_point and self.background.outlasts_training():
            self._look_in_background()

    def finish(self) -> None:
        if self.updates.synced:
            self._hold()
