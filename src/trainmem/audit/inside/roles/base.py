"""The moments at which a role may act. By default it does nothing."""

from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from trainmem.audit.inside.actions.batches import BatchFeeder
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.forecast import OptimizerWatch
from trainmem.audit.inside.actions.outlook import Outlook
from trainmem.audit.inside.actions.redraw import DrawKeeper
from trainmem.audit.inside.actions.replay import GradientReplay
from trainmem.audit.inside.sync.base import SyncPoint
from trainmem.launch.plans import Baseline, MergeLines
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import Snapshot, SnapshotStore
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.caches import places_of_grown
from trainmem.observe.discovery.live import Live
from trainmem.observe.places import Line
from trainmem.observe.tracking.averages import Averages
from trainmem.observe.tracking.records import UpdateRecord


class Role:
    def __init__(
        self, process: Process, sync_point: SyncPoint, baseline: Baseline | None = None
    ) -> None:
        self.process = process
        self.sync_point = sync_point
        self.send = process.channel.send
        self.batches = BatchFeeder(process)
        self.averages = Averages()
        self.replay: GradientReplay | None = None
        self.optimizers: OptimizerWatch | None = None  # from the sync point on
        self.draws: DrawKeeper | None = None  # likewise
        self._baseline = baseline

    @property
    def reference_store(self) -> SnapshotStore:
        assert self._baseline
        return self.process.store(self._baseline.folder)

    @cached_property
    def reference(self) -> Snapshot:
        # Not loaded at start-up: it may name the script's own classes.
        snapshot = self.reference_store.get_snapshot("state.pt")
        assert snapshot
        return snapshot

    def live(self) -> Live:
        """This process's state, along the reference's layout."""
        return Live(self.reference.layout, Scope())

    def feeding_loader(self, live: Live) -> str | None:
        """The path of the loader that gave the last batch."""
        loaders = live.of_kind("loader").items()
        return next(
            (p for p, loader in loaders if loader.dataset is self.batches.last_dataset), None
        )

    def outlook(self, differences: Differences) -> Outlook:
        live = differences.live
        loader = live.objects.get(self.feeding_loader(live) or "")
        assert self._baseline
        return Outlook(differences, loader, self.process.channel, self._baseline.flow_seconds)

    def track_like_the_reference(self, live: Live) -> None:
        """So that the checksums of their updates cover the same tensors."""
        self.averages = Averages(self.reference_store.get("averages.pt"))
        self.process.observer.updates.record.caches = places_of_grown(live)

    def is_merge_line(self, line: Line, merge_lines: MergeLines) -> bool:
        return bool(merge_lines) and line == merge_lines[self.process.rank]

    def has_enough(self, compared: int) -> bool:
        """If the reference ended by itself, one more update shows that this run does not."""
        baseline = self._baseline
        return baseline is not None and compared >= baseline.updates + baseline.ends

    def at_start(self) -> None:
        """At the first backward pass."""

    def on_update_begun(self, number: int) -> None:
        """After the first optimizer step of this update."""

    def after_step(self) -> None:
        """After each step. Unlike the other moments, what the script does here is observed."""

    def on_write(self, path: Path) -> None:
        """Before the thread that trains writes under {dir}."""

    def on_line(self, frame: FrameType, line: Line) -> None:
        """Before each line between the save or the load and the sync point."""

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        """Returns the inputs that the forward pass is to run on."""
        return inputs

    def on_first_backward(self, loss: Any) -> None:
        """The first after the sync point."""

    def on_record(self, record: UpdateRecord) -> None:
        """After every update, also before the sync point."""

    def after_update(self, number: int, record: UpdateRecord) -> None:
        """Updates are counted from the sync point here."""
        if self.replay:
            self.replay.after_update(record, self.averages)
        if self.optimizers:
            self.optimizers.after_update(number)

    def finish(self, updates: int) -> None:
        """Nothing of the script's will be watched after this."""
