"""The moments at which a role may act. By default it does nothing."""

from functools import cached_property
from types import FrameType
from typing import Any

from torch import nn

from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.observe.tracking.averages import Averages
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.actions.batches import Batches
from trainmem.script.actions.replay import Replay
from trainmem.script.actions.snapshots import Snapshot, Store
from trainmem.script.process.identity import Process
from trainmem.script.protocol import Line
from trainmem.state.compare import identical


class Role:
    def __init__(self, process: Process, checkpoints: Any) -> None:
        self.process, self.plan, self.checkpoints = process, process.plan, checkpoints
        self.send = process.channel.send
        self.batches, self.averages = Batches(process), Averages()
        self.replay: Replay | None = None
        self.prepare()

    def store(self, folder: str | None) -> Store:
        return Store(folder, self.process.rank)

    @cached_property
    def reference(self) -> Snapshot:
        # Not loaded at start-up: it may name the script's own classes.
        return self.store(self.plan.reference).get("state.pt")

    def live(self) -> Live:
        """This process's state, along the reference's layout."""
        return Live(self.reference.layout, Scope())

    def follow_averages(self) -> None:
        self.averages = Averages(self.store(self.plan.reference).get("averages.pt"))

    def is_merge_line(self, line: Line) -> bool:
        return line == self.plan.merge_lines.get(str(self.process.rank))

    def prepare(self) -> None:
        """As torch is imported."""

    def at_start(self) -> None:
        """At the first backward pass."""

    def on_step(self, number: int) -> None:
        """After the first optimizer step of this update."""

    def after_step(self) -> None:
        """After each step, and outside the watcher's own work."""

    def on_line(self, frame: FrameType, line: Line) -> None:
        """Before each line between the save or the load and the sync point."""

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        """Returns the inputs that the forward pass is to run on."""
        return inputs

    def on_first_backward(self, loss: Any) -> None:
        """The first after the sync point."""

    def after_update(self, number: int, record: UpdateRecord) -> None:
        """Updates are counted from the sync point here."""
        if self.replay:
            self.replay.after_update(record, self.averages)

    def finish(self, updates: int) -> None:
        """Nothing of the script's will be watched after this."""


def agreeing_generators(snapshot: Snapshot) -> set[str]:
    return {
        name
        for name, adapter in global_adapters().items()
        if identical(adapter.read()[adapter.key], snapshot.values.get(adapter.key))
    }
