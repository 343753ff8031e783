"""What the watcher asks of the tracker of saves, and of the tracker of loads."""

from abc import ABC, abstractmethod
from pathlib import Path

from trainmem.observe.tracking.lines import Tracer
from trainmem.script.events import Synced
from trainmem.script.process.identity import Process
from trainmem.script.tracking.updates import UpdateTracker


class CheckpointTracker(ABC):
    def __init__(self, process: Process, updates: UpdateTracker, tracer: Tracer) -> None:
        self.process, self.plan, self.updates, self.tracer = process, process.plan, updates, tracer

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.plan.dir))

    @abstractmethod
    def is_sync_point(self) -> bool:
        """Asked before each training forward pass."""

    @abstractmethod
    def sync(self) -> Synced: ...

    @abstractmethod
    def after_sync(self) -> None: ...

    def has_just_saved(self) -> bool:
        return False

    def on_step(self, number: int) -> None:  # noqa: B027
        """An optimizer has made the first step of this update."""

    def at_exit(self) -> None:  # noqa: B027
        """The script has ended by itself."""

    def finish(self) -> None:  # noqa: B027
        """Nothing more will be watched."""
