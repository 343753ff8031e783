"""Which checkpoint files are read, and which objects are loaded at which line."""

from pathlib import Path
from typing import Any

from trainmem.observe.discovery.frames import users_line
from trainmem.observe.listener import Listener
from trainmem.observe.places import Load, Location
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.state.checkpoints.formats import is_checkpoint


class LoadTracker:
    def __init__(self, thread: TrainingThread, listener: Listener) -> None:
        self._thread = thread
        self._listener = listener
        self._forget()

    def _forget(self) -> None:
        self.files: list[Path] = []  # read since the last training pass
        self._location: Location | None = None
        self._targets: dict[int, tuple[Any, Location | None]] = {}

    def on_read(self, path: Path) -> None:
        if is_checkpoint(path):
            self.files.append(path)
            if self._thread.is_current():
                self._location = self._location or users_line()
            self._listener.on_read(path)

    def on_load(self, target: Any, *_: Any, **__: Any) -> None:
        if self.files and not self._thread.nesting.in_observer:
            with self._thread.unobserved():
                self._targets[id(target)] = (target, users_line())

    def pending(self) -> Load:
        """What has been read and loaded since the last training pass."""
        return Load(sorted(set(self.files)), self._location, self._targets)

    def report(self) -> None:
        if self.files:
            load = self.pending()
            self._forget()
            self._listener.on_load(load)
