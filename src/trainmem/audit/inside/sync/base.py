"""What the watcher asks of the search for the sync point, and what it tells it."""

from abc import ABC, abstractmethod
from pathlib import Path

from trainmem.launch.events import Synced
from trainmem.launch.process.identity import Process
from trainmem.observe.places import Load, Save
from trainmem.observe.tracking.lines import Tracer


class SyncPoint(ABC):
    def __init__(self, process: Process, tracer: Tracer) -> None:
        self.process = process
        self.launch = process.launch
        self.observer = process.observer
        self.tracer = tracer
        self.passed = False

    @abstractmethod
    def is_here(self) -> bool:
        """Asked before each training forward pass."""

    @abstractmethod
    def event(self) -> Synced: ...

    @abstractmethod
    def after_sync(self) -> None: ...

    def on_write(self, path: Path) -> None: ...  # noqa: B027

    def on_hand_off(self, call: str) -> None: ...  # noqa: B027

    def on_save(self, save: Save) -> None: ...  # noqa: B027

    def on_read(self, path: Path) -> None: ...  # noqa: B027

    def on_load(self, load: Load) -> None: ...  # noqa: B027

    def on_update_begun(self, number: int) -> None:  # noqa: B027
        """An optimizer has made the first step of this update."""

    def after_first_update(self) -> None:  # noqa: B027
        """The first after the sync point."""

    def at_exit(self) -> None:  # noqa: B027
        """The script has ended by itself."""

    def finish(self) -> None:  # noqa: B027
        """Nothing more will be watched."""


class Nowhere(SyncPoint):
    """For a run that is compared with none."""

    def is_here(self) -> bool:
        return False

    def event(self) -> Synced:
        raise AssertionError("This run has no sync point.")

    def after_sync(self) -> None: ...
