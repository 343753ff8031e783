"""A thread for a watch's files, so that a slow disk never holds an update up."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trainmem.observe.tracking.thread import start_unlisted

_LONGEST_BACKLOG = 1000  # tasks


class Disk:
    """Runs tasks in order. After the first that fails it keeps that error, and runs no more."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.seconds = 0.0  # of CPU time
        self._tasks: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._is_running = False

    @property
    def is_behind(self) -> bool:
        return self._tasks.qsize() > _LONGEST_BACKLOG

    def submit(self, task: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not self._is_running:
            self._is_running = True
            start_unlisted(self._run)
        self._tasks.put(partial(task, *args, **kwargs))

    def wait(self, seconds: float) -> None:
        """Until all tasks so far are done, but no longer than this."""
        if self._is_running:
            done = threading.Event()
            self._tasks.put(done.set)
            if self.error is None:
                done.wait(seconds)

    def close(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while task := self._tasks.get():
            try:
                if self.error is None or not isinstance(task, partial):
                    task()
            except Exception as error:
                self.error = error
            self.seconds = time.thread_time()
