"""The roles of runs that train from the start."""

import os
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainmem.observe.discovery.access_paths import Scope, users_line
from trainmem.observe.discovery.layout import survey
from trainmem.observe.discovery.live import Live
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.script.actions.damage import WeightSnapshots
from trainmem.script.actions.repair import compare, repair, suspect_of
from trainmem.script.actions.replay import ReplayRecorder
from trainmem.script.actions.snapshots import Snapshot, starting_checksums
from trainmem.script.actions.undo_save import SaveUndoer
from trainmem.script.events import Compared, Kept, SaveFound
from trainmem.script.protocol import Line, SavePoint
from trainmem.script.roles.base import Role
from trainmem.state.checksums import checksum

# What rounding noise reaches, and what does not move between a save and the next forward pass.
_GRAFTED = ("weights", "buffers", "optimizer", "average", "scaler")


class _Training(Role):
    _at_start: dict[str, str]

    def at_start(self) -> None:
        scope = Scope()
        self._at_start = starting_checksums(Live(survey(scope), scope))

    def graft(self) -> None:
        """Go on from an interrupted run's state, which noise has made differ from this run's."""
        if snapshot := self.store(self.plan.graft).get("state.pt"):
            keys = [key for key in snapshot.values if key.carrier in _GRAFTED]
            names = {suspect_of(key, snapshot.layout) for key in keys}
            repair(Live(snapshot.layout, Scope()), snapshot, names)

    def keep(self, live: Live) -> None:
        snapshot = Snapshot(live.layout, live.read(), self._at_start)
        self.store(self.plan.out).put("state.pt", snapshot)
        self.store(self.plan.out).put("averages.pt", self.averages.access_paths)
        loaders = live.of_kind("loader").items()
        names = [path for path, loader in loaders if loader.dataset is self.batches.last_dataset]
        draws = any(
            key.owner in ("random", "numpy.random") and checksum(value) != self._at_start[key.owner]
            for key, value in snapshot.values.items()
        )
        self.send(Kept(", ".join(names[:1] or sorted(live.layout.batch)[:3]), draws))


class Reference(_Training):
    """The uninterrupted run. It keeps its state at the sync point, and its weights after it."""

    def prepare(self) -> None:
        self._weights = WeightSnapshots(self.process)

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.graft()
        scope = Scope()
        live = Live(survey(scope, inputs), scope)
        self.averages.add(live.layout)
        self.keep(live)
        self.averages.checksums(set(), lambda: False)
        self._weights.begin(module, inputs)
        self._weights.keep_inputs()
        return inputs

    def after_update(self, number: int, record: UpdateRecord) -> None:
        self._weights.see_update(number, record, None)
        # An average may be created late, so look again, ever more rarely.
        if number > 1 and number.bit_count() == 1 and not self.process.exiting:
            self.averages.add(survey(Scope()))
            self.store(self.plan.out).put("averages.pt", self.averages.access_paths)

    def finish(self, updates: int) -> None:
        self._weights.keep(updates)


class Repeat(_Training):
    """Shows whether training repeats, and keeps the details that repairs need.

    If it does not repeat, this run becomes the reference: only a run's own resume shares its past.
    """

    def prepare(self) -> None:
        self.replay = ReplayRecorder(self.process) if self.plan.keep_details else None

    def on_line(self, frame: FrameType, line: Line) -> None:
        if self.is_merge_line(line):
            self.graft()
            live = self.live()
            self.store(self.plan.out).put(
                "merge.pt", Snapshot(live.layout, live.read(), self._at_start)
            )
            self.batches.on_fresh_loader = self._before_shuffle

    def _before_shuffle(self) -> None:
        self.store(self.plan.out).put("shuffle.pt", torch.get_rng_state())

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.batches.on_fresh_loader = None
        self.graft()
        live = self.live()
        self.follow_averages()
        self.send(Compared(compare(live, self.reference)))
        if self.plan.keep_details:
            self.keep(live)
        if self.batches.needed:
            self.batches.begin(live.layout, set())
        return inputs


class Interrupted(_Training):
    """Gets a signal after an update, and reports each place from which it then writes."""

    def prepare(self) -> None:
        self._due = self._sent = False
        self._kept_at: SavePoint | None = None
        self.checkpoints.on_own_write = self._on_write

    def on_step(self, number: int) -> None:
        self._due = number == self.plan.after

    def after_step(self) -> None:
        if self._due and not self._sent and self.plan.signal:
            self._sent = True
            self._keep()  # for a rank that writes nothing
            os.kill(os.getpid(), self.plan.signal)

    def _keep(self) -> None:
        with self.process.unwatched():
            scope = Scope()
            self.keep(Live(survey(scope), scope))

    def _on_write(self, point: SavePoint, path: Path) -> None:
        if self._sent:
            if point != self._kept_at:
                self._kept_at = point
                self._keep()
            self.send(SaveFound(point, [self.checkpoints.name(path)], users_line()))


class UndoneSave(Role):
    """Puts back what the lines that save did to the live state."""

    def prepare(self) -> None:
        self._undoer = SaveUndoer(self.process)
        self.checkpoints.on_own_write = lambda *_: setattr(self._undoer, "wrote", True)

    def on_step(self, number: int) -> None:
        self._undoer.on_update(number)

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        self.follow_averages()
        return inputs
