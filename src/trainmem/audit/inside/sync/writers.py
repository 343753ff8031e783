"""The threads and processes that write a checkpoint in the background."""

import multiprocessing
import os
import threading
import time
from pathlib import Path

from trainmem.launch.process.identity import Process
from trainmem.observe.places import Save
from trainmem.state.checkpoints.formats import is_checkpoint

_LONGEST_DELAY = 2.0  # seconds; a script may wait for its writer at once
_LONGEST_WAIT = 30.0  # for a writing process that outlives the training


class Writers:
    def __init__(self, process: Process, after: int) -> None:
        self._process = process
        self._after = after  # the least update that the audited save may follow
        self._thread = process.observer.thread
        self._background = process.observer.saves.background
        self._log = process.launch.file("other-writes")  # of processes that do not train
        self._bytes_read = 0
        self._go_on = threading.Event()
        self._go_on.set()

    def is_writing(self) -> bool:
        """Is the running thread one of them?"""
        if self._thread.in_this_process:
            return not self._thread.is_current()
        return self._process.training_has_begun()

    def on_write(self, path: Path) -> None:
        if not self._thread.in_this_process:
            with self._log.open("ab") as log:
                log.write(os.fsencode(path) + b"\0")
        elif path.is_dir() or not path.exists() or is_checkpoint(path):  # and is not a log
            self._go_on.wait(_LONGEST_DELAY)
            self._go_on.set()

    def first_save(self) -> Save | None:
        if self._background.calls and self._log.exists():
            *names, _ = self._log.read_bytes()[self._bytes_read :].split(b"\0")
            self._bytes_read += sum(len(name) + 1 for name in names)
            self._background.paths.update(Path(os.fsdecode(name)) for name in names)
        return self._background.first(self._after)

    def save_at_exit(self) -> Save | None:
        """Waits for the writers, as Python is about to."""
        if not self._background.calls:
            return None
        deadline = time.monotonic() + _LONGEST_WAIT
        for child in multiprocessing.active_children():
            while not child.daemon and child.is_alive() and time.monotonic() < deadline:
                if save := self.first_save():
                    return save
                child.join(0.05)
        return self.first_save()

    def hold_back(self) -> None:
        """As a slow disk would. A thread that was handed live tensors then races in every run."""
        self._go_on.clear()

    def let_go(self) -> None:
        self._go_on.set()

    def wait(self) -> None:
        """Until the saves that this process is known to have under way are written."""
        self.let_go()
        while self._process.observer.saves.calls.under_way:
            time.sleep(0.005)
