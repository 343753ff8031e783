"""The one tracker of saves. It hears of calls, and of the files in an observed folder."""

from pathlib import Path
from typing import Any

from trainmem.observe.listener import Listener
from trainmem.observe.places import Save, SavePoint
from trainmem.observe.tracking.background import (
    HAND_OFF,
    MODULE_STATE,
    OPTIMIZER_STATE,
    BackgroundSaves,
)
from trainmem.observe.tracking.save_block import SaveBlock
from trainmem.observe.tracking.save_calls import SaveCalls
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.observe.tracking.updates import UpdateTracker
from trainmem.state.checkpoints.formats import is_checkpoint


class SaveTracker:
    def __init__(
        self,
        thread: TrainingThread,
        updates: UpdateTracker,
        listener: Listener,
        *,
        observes_files: bool,
    ) -> None:
        self._thread = thread
        self._updates = updates
        self._listener = listener
        self.calls = SaveCalls(thread, updates, listener)
        self.background = BackgroundSaves()
        self.observes_files = observes_files
        self.locating = observes_files  # whether to find the lines that save, which takes time
        self._forget()

    def _forget(self) -> None:
        # The paths written since the last training pass, each with the update that it followed.
        self._touched: dict[Path, int] = {}
        self._block = SaveBlock()

    @property
    def here(self) -> SavePoint:
        count = self._updates.count
        earlier = [path for path, update in self._touched.items() if update < count]
        return SavePoint(count, self._updates.passes, bool(self._checkpoints(earlier)))

    @property
    def has_written(self) -> bool:
        """Anything, since the last training pass."""
        return bool(self._touched)

    def on_write(self, path: Path) -> None:
        if self._thread.is_current():
            self._touched.setdefault(path, self._updates.count)
            if self.locating:
                self._block.see_write(path)
        elif self._thread.in_this_process:
            self.background.paths.add(path)
        self._listener.on_write(path)

    def handing_off(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A loader hands work to its workers at every update, so most calls are passed over."""
        if self.observes_files or self.calls.was_asked_in(self._updates.count):
            self.on_call(HAND_OFF)
        return original(*args, **kwargs)

    def on_call(self, call: str) -> None:
        thread = self._thread
        if thread.identity and thread.is_current() and not thread.nesting.inside:
            with thread.unobserved():
                if call == MODULE_STATE:
                    self.calls.on_module_state()
                elif call == OPTIMIZER_STATE:
                    self.calls.on_optimizer_state()
                else:
                    self.calls.on_hand_off()
                if self.locating:
                    self.background.on_call(call, self.here)
                self._listener.on_hand_off(call)

    def pending(self) -> list[Path]:
        """The checkpoint files that were written since the last training pass."""
        return self._checkpoints(list(self._touched))

    def _checkpoints(self, paths: list[Path]) -> list[Path]:
        # A folder that was made, or renamed into place, stands for the files in it.
        folders = [path for path in paths if path.is_dir() and not path.is_symlink()]
        files = {*paths, *(path for folder in folders for path in folder.rglob("*"))}
        files -= self.background.paths
        return sorted(path for path in files if is_checkpoint(path) and not path.is_symlink())

    def report(self) -> None:
        if not self._touched:
            return
        save = None
        if files := self.pending():
            save = Save(self.here, files, self._block.line(files), self._block.locate(files))
        self._forget()
        if save:
            self._listener.on_save(save)
