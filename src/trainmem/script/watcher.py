"""Join the parts of the watcher: the trackers say what the script does, and the role acts."""

import resource
import sys
import time
from types import FrameType
from typing import Any

from torch import nn

from trainmem.observe.tracking.lines import Tracer
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.events import StoppedEarly, Update, Usage
from trainmem.script.process.identity import Process
from trainmem.script.process.imports import ImportReport
from trainmem.script.protocol import Line
from trainmem.script.roles import ROLES
from trainmem.script.tracking.loads import LoadTracker
from trainmem.script.tracking.saves import SaveTracker
from trainmem.script.tracking.updates import UpdateTracker


class Watcher:
    def __init__(self, process: Process, imports: ImportReport | None) -> None:
        self.process, self.plan, self._imports = process, process.plan, imports
        self.updates, self.tracer = UpdateTracker(process, self), Tracer(self._on_line)
        self.checkpoints: LoadTracker | SaveTracker = (
            LoadTracker if self.plan.resuming else SaveTracker
        )(process, self.updates, self.tracer)
        self.role = ROLES[self.plan.role](process, self.checkpoints)
        self.updates.always_locate = self.role.batches.needed
        self._compared = 0  # update records since the sync point
        self._synced_at, self._accelerated = 0, False
        self._clocks = (time.monotonic(), time.process_time())
        process.on_exit = self._at_exit

    def _on_line(self, frame: FrameType, line: Line) -> None:
        if self.process.is_trainer():
            with self.process.unwatched():
                self.role.on_line(frame, line)

    def fetch(self, original: Any, iterator: Any) -> Any:
        batch = self.role.batches.fetch(original, iterator)
        if self.plan.impact and self.process.is_trainer():
            self.updates.see_batch(batch)
        return batch

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.updates.synced and self.role.replay and not self.process.nesting.in_watcher:
            return self.role.replay.before_step(optimizer, args, kwargs)
        return None

    # What the update tracker reports

    def on_start(self) -> None:
        if self._imports:
            self._imports.send()
        self.role.at_start()

    def on_training_pass(self, module: nn.Module | None, inputs: Any) -> Any:
        """Returns the inputs that the pass is to run on."""
        if self.checkpoints.is_sync_point():
            inputs = self._sync(module, inputs)
        return self.role.batches.on_pass(inputs)

    def _sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.process.claim()
        self.process.channel.send(self.checkpoints.sync())
        self.updates.sync()
        self._synced_at = self.updates.count
        self._clocks = (time.monotonic(), time.process_time())
        inputs = self.role.at_sync(module, inputs)
        self.checkpoints.after_sync()
        return inputs

    def on_first_backward(self, loss: Any) -> None:
        self.role.on_first_backward(loss)

    def before_update(self) -> None:
        if self.plan.resuming and not self.updates.synced:
            self._sync(None, ())

    def on_step(self, number: int) -> None:
        self.checkpoints.on_step(number)
        self.role.on_step(number)

    def after_step(self) -> None:
        self.role.after_step()

    def on_update(self, record: UpdateRecord, last: bool) -> None:
        fields, weights = record.checksums()
        if not self.updates.synced:
            self.process.channel.send(Update(self.updates.count, False, **fields))
            return
        self._compared += 1
        averages = self.role.averages
        fields["averages"] = averages.checksums(weights, self.checkpoints.has_just_saved)
        if self._compared == 1:
            self._accelerated = any(not weight.is_cpu for weight in record.tensors()[0])
        # The role's files come first: the audit may end this run as soon as it has the event.
        self.role.after_update(self._compared, record)
        moving = sorted(averages.moving)
        self.process.channel.send(Update(self.updates.count, True, **fields, moving=moving))
        plan = self.plan
        enough = plan.steps is not None and self.updates.count >= self._synced_at + plan.steps
        if not last and (enough or (plan.limit and self._compared >= plan.limit + plan.ends)):
            self._finish()
            self.process.channel.halt(StoppedEarly())

    def _finish(self) -> None:
        self.checkpoints.finish()
        self.process.finished = True
        wall, busy = time.monotonic() - self._clocks[0], time.process_time() - self._clocks[1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        self.process.channel.send(
            Usage(peak, busy / wall, self._accelerated, self.process.has_group)
        )
        if self._compared:
            self.role.finish(self._compared)

    def _at_exit(self) -> None:
        self.tracer.stop()
        self.updates.close(last=True)
        self.checkpoints.at_exit()
        self._finish()
