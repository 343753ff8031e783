"""In a training run the sync point follows the audited save.

A save by the one thread that trains is found as it happens. One in the background is seen too late
for a snapshot, and a rank that writes nothing does not see one at all. Then this run only locates
the save, and a second run takes the snapshot there.
"""

import time
from pathlib import Path
from typing import NoReturn

from trainmem.observe.places import Save
from trainmem.observe.tracking import files
from trainmem.observe.tracking.lines import Tracer
from trainmem.script.events import Holding, SaveFound, StoppedEarly, Synced
from trainmem.script.plans import InterruptedPlan, TrainingPlan, UndoneSavePlan
from trainmem.script.process.identity import Process
from trainmem.script.protocol import COPIED, SAVE_BEGAN
from trainmem.script.sync.base import SyncPoint
from trainmem.script.sync.writers import Writers


class AfterSave(SyncPoint):
    def __init__(self, process: Process, tracer: Tracer, plan: TrainingPlan) -> None:
        super().__init__(process, tracer)
        self._plan = plan
        self._known = plan.save.point  # where an earlier run has found the save
        self._trigger = self._known.trigger if self._known else None
        self._writers = Writers(process, plan.save.after)
        self._save: Save | None = None  # made since the last training pass
        self._traces = not isinstance(plan, UndoneSavePlan)  # which traces lines by itself
        self._copied = not plan.keep_checkpoint
        self.observer.saves.locating = False
        self.observer.updates.sites = list(plan.save.sites)

    @property
    def _awaiting_save(self) -> bool:
        return not self.passed and self.observer.updates.count >= self._plan.save.after

    def on_write(self, path: Path) -> None:
        if self._writers.is_writing():
            self._writers.on_write(path)
        elif self._awaiting_save and self._traces:
            self.tracer.start()

    def on_hand_off(self, call: str) -> None:
        if self.passed and call == self._trigger:
            self._hold()  # the next save begins

    def on_save(self, save: Save) -> None:
        if self._awaiting_save:
            self._save = save

    def on_update_begun(self, number: int) -> None:
        self.observer.saves.locating = self._awaiting_save
        if self._known and number == self._known.update:
            self.launch.file(SAVE_BEGAN).touch()
            if self._traces:
                self.tracer.start()
            if self._trigger:
                self._writers.hold_back()

    def is_here(self) -> bool:
        updates = self.observer.updates
        if self.passed:
            if self._known and updates.count > self._known.update:
                self._writers.let_go()
            return False
        if self._known:
            if (updates.count, updates.passes) >= (self._known.update, self._known.passes):
                return True
            self._save = None
            return False
        if self._save:
            if isinstance(self._plan, InterruptedPlan) or self.process.world_size > 1:
                self._stop_at(self._save)
            return True
        if self._awaiting_save and (save := self._writers.first_save()):
            self._stop_at(save)
        self.tracer.stop()
        return False

    def _stop_at(self, save: Save) -> NoReturn:
        names = self.launch.names(save.files)
        self.process.channel.send(SaveFound(save.point, names, save.location, save.block))
        self.process.channel.halt(StoppedEarly())

    def event(self) -> Synced:
        updates = self.observer.updates
        save = self._save or Save(self.observer.saves.here, [], None)
        return Synced(
            self._known or save.point,
            self.launch.names(save.files),
            save.location,
            self.tracer.stop(),
            updates.sites,
            new_site=len(updates.sites) > updates.sites_at_step,
            block=save.block,
        )

    def after_sync(self) -> None:
        self.observer.saves.locating = False
        if not (self._trigger or self._copied):
            # It does not wait yet: a later stage of a pipeline gets here only after this pass.
            self.process.channel.send(Holding())
            files.subscribe(self.observer.patches, self._before_a_change)

    def _before_a_change(self, operation: files.Operation, path: Path) -> None:
        if operation != "read" and not self._copied and path.is_relative_to(self.launch.dir):
            self._wait_for_the_copy()

    def after_first_update(self) -> None:
        if not self._trigger:
            self._wait_for_the_copy()

    def _hold(self) -> None:
        if self._trigger and not self._copied:
            self._writers.wait()
            self.process.channel.send(Holding())
        self._wait_for_the_copy()

    def _wait_for_the_copy(self) -> None:
        """The audit copies {dir} once every rank has written its part."""
        while not (self._copied or self.launch.file(COPIED).exists()):
            time.sleep(0.005)
        self._copied = True

    def at_exit(self) -> None:
        if self._awaiting_save and not self._known and (save := self._writers.save_at_exit()):
            self._stop_at(save)

    def finish(self) -> None:
        if self.passed:
            self._hold()
