"""Saves that another thread or process writes, and the place in training where each began."""

import multiprocessing
import os
import threading
import time
from pathlib import Path
from typing import Any

from trainmem.checkpoints.formats import is_checkpoint
from trainmem.observe.discovery.access_paths import users_line
from trainmem.script.process.identity import Process
from trainmem.script.protocol import SavePoint

_LONGEST_DELAY = 2.0  # seconds; a script may wait for its writer at once
_LONGEST_WAIT = 30.0  # for a writing process that outlives the training
# What the training thread does to begin a save, the surest sign first.
_SIGNS = (
    ("optimizer state", "hand-off"),
    ("optimizer state",),
    ("module state", "hand-off"),
    ("hand-off",),
)


class BackgroundSaves:
    def __init__(self, process: Process) -> None:
        self._process = process
        self.paths: set[Path] = set()
        self._calls: dict[tuple[int, int], dict[str, str | None]] = {}  # by place, with the line
        self._log = process.plan.file("other-writes")  # of processes that do not train
        self._read = 0
        self._under_way: set[object] = set()
        self._go_on = threading.Event()
        self._go_on.set()

    def on_write(self, path: Path) -> bool:
        """Note a write by a thread that does not train. False before training has begun."""
        process = self._process
        if process.trains:
            self.paths.add(path)
            if path.is_dir() or not path.exists() or is_checkpoint(path):  # and is not a log
                self._go_on.wait(_LONGEST_DELAY)
                self._go_on.set()
        elif any(Path(process.plan.out).glob("training-*")):
            with self._log.open("ab") as log:
                log.write(os.fsencode(path) + b"\0")
        else:
            return False
        return True

    def on_call(self, kind: str, here: SavePoint) -> None:
        calls = self._calls.setdefault((here.update, here.passes), {})
        if kind not in calls:
            calls[kind] = users_line()

    def found(self) -> tuple[SavePoint, list[Path], str | None] | None:
        """The first save that has reached the disk: where it began, its files, and its line."""
        if self._calls and self._log.exists():
            *names, _ = self._log.read_bytes()[self._read :].split(b"\0")
            self._read += sum(len(name) + 1 for name in names)
            self.paths.update(Path(os.fsdecode(name)) for name in names)
        if not (files := sorted(filter(is_checkpoint, list(self.paths)))):
            return None
        for signs in _SIGNS:
            for place, calls in self._calls.items():
                if all(sign in calls for sign in signs):
                    return SavePoint(*place, trigger=signs[0]), files, calls[signs[-1]]
        self.paths.difference_update(files)  # of a save from before the updates that count
        return None

    def outlasts_training(self) -> bool:
        """At the exit: wait for the writers, as Python is about to. True if there may be any."""
        deadline = time.monotonic() + _LONGEST_WAIT
        for child in multiprocessing.active_children() if self._calls else ():
            while not child.daemon and child.is_alive() and time.monotonic() < deadline:
                if self.found():
                    return True
                child.join(0.05)
        return bool(self._calls)

    def delay(self, wanted: bool) -> None:
        """Hold the writer back for one update, as a slow disk would.

        A thread that was handed live tensors then races with that update in every run.
        """
        if wanted:
            self._go_on.clear()

    def on_pass(self, updates: int) -> None:
        planned = self._process.plan.save_point
        if planned and updates > planned.update:
            self._go_on.set()

    def writing(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._process.is_trainer():
            return original(*args, **kwargs)
        self._under_way.add(token := object())
        try:
            return original(*args, **kwargs)
        finally:
            self._under_way.discard(token)

    def writing_later(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For `torch.distributed.checkpoint.async_save`, which returns a future."""
        answer = original(*args, **kwargs)
        future = getattr(answer, "upload_completion", answer)
        self._under_way.add(future)
        future.add_done_callback(self._under_way.discard)
        return answer

    def wait(self) -> None:
        """Until the saves that this process is known to have under way are written."""
        if self._process.plan.save_point and self._process.plan.save_point.trigger:
            self._go_on.set()
            while self._under_way:
                time.sleep(0.005)
