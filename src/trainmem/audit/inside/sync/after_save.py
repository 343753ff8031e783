"""In a training run the sync point follows the audited save.

A save by the thread that trains is found as it happens, and rank 0 tells the others of it. One in
the background is seen too late for a snapshot. Then this run only locates the save, and a second
run takes the snapshot there.
"""

import time
from pathlib import Path
from typing import NoReturn

from trainmem.audit.inside.sync import followers
from trainmem.audit.inside.sync.base import SyncPoint
from trainmem.audit.inside.sync.strays import StraySaves
from trainmem.audit.inside.sync.writers import Writers
from trainmem.launch.events import Holding, SaveFound, StoppedEarly, Synced
from trainmem.launch.plans import InterruptedPlan, TrainingPlan, UndoneSavePlan
from trainmem.launch.process.identity import Process
from trainmem.launch.protocol import COPIED, SAVE_BEGAN
from trainmem.observe.places import Save
from trainmem.observe.tracking import files
from trainmem.observe.tracking.background import HAND_OFF
from trainmem.observe.tracking.lines import Tracer


class AfterSave(SyncPoint):
    def __init__(self, process: Process, tracer: Tracer, plan: TrainingPlan) -> None:
        super().__init__(process, tracer)
        self._plan = plan
        self._known = plan.save.point  # where an earlier run has found the save
        self._trigger = self._known.trigger if self._known else None
        self._writers = Writers(process, plan.save.after)
        self.strays = StraySaves(process)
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
            return
        self.strays.on_progress()
        if self._awaiting_save and self._traces:
            self.tracer.start()

    def on_hand_off(self, call: str) -> None:
        if call == HAND_OFF:
            self.strays.on_progress()
        if self.passed and call == self._trigger:
            self._hold()  # the next save begins

    def on_save(self, save: Save) -> None:
        if self._awaiting_save:
            self._save = save

    def on_update_begun(self, number: int) -> None:
        self.observer.saves.locating = self._awaiting_save
        is_the_one = self._known is not None and number == self._known.update
        if is_the_one:
            self.launch.file(SAVE_BEGAN).touch()
            if self._trigger:
                self._writers.hold_back()
        # A rank that writes nothing cannot tell in time whether a save follows.
        may_be = self._awaiting_save and not self._known and self.process.world_size > 1
        if self._traces and (is_the_one or may_be):
            self.tracer.start()

    def is_here(self) -> bool:
        updates = self.observer.updates
        if self.passed:
            if self._known and updates.count > self._known.update:
                self._writers.let_go()
            return False
        self.strays.check()
        if self._known:
            if (updates.count, updates.passes) >= (self._known.update, self._known.passes):
                return True
            self._save = None
            return False
        if self._awaiting_save and self._has_just_saved():
            return True
        if self._awaiting_save and (save := self._save or self._writers.first_save()):
            self._stop_at(save)
        self.tracer.stop()
        return False

    def _has_just_saved(self) -> bool:
        """So that every rank can take its snapshot now."""
        here = self.observer.saves.here
        if isinstance(self._plan, InterruptedPlan):
            return False
        if self.process.world_size == 1:
            return self._save is not None
        if here.passes or (self._save and self._save.point.within_update):
            return False
        if self.process.rank:
            return followers.has_saved(self.launch, here.update)
        if self._save:
            return followers.tell_save(self.launch, here.update)
        followers.tell_no_save(self.launch, here.update)
        return False

    def on_torch_save(self, content: object, destination: object) -> None:
        # A file that is open under {dir} is still empty, so it is not known for a checkpoint yet.
        path = files.target_of(destination) or files.target_of(getattr(destination, "name", None))
        is_inside = path is not None and path.is_relative_to(self.launch.dir)
        if self._awaiting_save and not (is_inside or self.observer.saves.has_written):
            self.strays.on_torch_save(content)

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
        self.strays.on_progress()
        if self._awaiting_save and not self._known and (save := self._writers.save_at_exit()):
            self._stop_at(save)

    def finish(self) -> None:
        if self.passed:
            self._hold()
