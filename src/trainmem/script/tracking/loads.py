"""In a resumed run: which checkpoint files are read and which objects loaded, at which line."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from trainmem.checkpoints.formats import is_checkpoint
from trainmem.observe.discovery.access_paths import users_line
from trainmem.observe.tracking.lines import Tracer
from trainmem.script.events import Synced
from trainmem.script.process.identity import Process
from trainmem.script.protocol import SavePoint
from trainmem.script.tracking.checkpoints import CheckpointTracker
from trainmem.script.tracking.updates import UpdateTracker
from trainmem.state.values import map_leaves


class LoadTracker(CheckpointTracker):
    def __init__(self, process: Process, updates: UpdateTracker, tracer: Tracer) -> None:
        super().__init__(process, updates, tracer)
        self.loaded: dict[int, tuple[Any, str | None]] = {}  # by id: the object and the line
        self.unpickled: dict[str, Any] = {}  # by file: what the script's own load returned
        self._reads: list[str] = []
        self._location: str | None = None

    @property
    def _listening(self) -> bool:
        return not (self.updates.synced or self.process.nesting.in_watcher)

    def on_read(self, path: Path) -> None:
        if self._listening:
            with self.process.unwatched():
                if is_checkpoint(path):
                    self._reads.append(self.name(path))
                    if self.process.is_trainer():
                        self._location = self._location or users_line()
                        self.tracer.start(self.plan.functions)

    def on_load(self, target: Any) -> None:
        if self._listening and self._reads:
            self.loaded[id(target)] = (target, users_line())

    def reading(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The audit unpickles no file of the script's, but may look at what the script got."""
        content = original(*args, **kwargs)
        if self._listening and self._reads and self.plan.checkpoint:
            # A copy, since the script goes on to change what it got. Without one, no stage.
            with self.process.unwatched(), suppress(Exception):
                self.unpickled[self._reads[-1]] = map_leaves(_copy_on_cpu, content)
        return content

    def is_sync_point(self) -> bool:
        return not self.updates.synced

    def sync(self) -> Synced:
        point = SavePoint(self.updates.count, 0)
        return Synced(point, sorted(set(self._reads)), self._location, self.tracer.stop(), [])

    def after_sync(self) -> None:
        self.loaded, self.unpickled = {}, {}


def _copy_on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf if leaf.is_meta else leaf.detach().to("cpu", copy=True)
    return copy.deepcopy(leaf)
