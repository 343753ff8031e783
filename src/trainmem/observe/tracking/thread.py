"""Which thread trains, and whether it is now in the script's own code or in the observer's."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from trainmem.observe.compat.python import READ_FRAMES, release_variables


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.inside = False  # a module call, a backward pass or the observer's own work
        self.in_observer = False
        self.began = 0.0  # the outermost block
        self.held_back: dict[int, Callable[[], Any]] = {}  # handlers, by signal


class TrainingThread:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.on_error = on_error
        self.nesting = _Nesting()
        self.identity: tuple[int, int] | None = None  # process and thread, once one has trained
        self.finished = False  # nothing more is to be observed
        self.seconds = 0.0  # spent on our own work, in the blocks that have ended

    def unobserved(self) -> "_Unobserved":
        """A block for our own work. An error ends the block, and never reaches the script."""
        return _Unobserved(self)

    def seconds_so_far(self) -> float:
        """To be asked inside such a block."""
        return self.seconds + time.perf_counter() - self.nesting.began

    @property
    def in_this_process(self) -> bool:
        """False in a process that was forked from the one that trains."""
        return self.identity is not None and self.identity[0] == os.getpid()

    def is_current(self) -> bool:
        """Until one has trained, any thread may be it, except that of a data worker."""
        if self.identity is None:
            return get_worker_info() is None and not self.finished
        return self.identity == (os.getpid(), threading.get_ident()) and not self.finished

    def claim(self) -> None:
        """Take the running thread for the one that trains."""
        if not self.in_this_process:
            self.identity = (os.getpid(), threading.get_ident())


class _Unobserved:
    def __init__(self, thread: TrainingThread) -> None:
        self._thread = thread

    def __enter__(self) -> None:
        nesting = self._thread.nesting
        self._was_inside = nesting.inside
        self._is_nested = nesting.in_observer
        if not self._is_nested:
            nesting.began = time.perf_counter()
        nesting.in_observer = nesting.inside = True

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> bool:
        thread = self._thread
        nesting = thread.nesting
        is_ours = isinstance(error, Exception)
        try:
            if isinstance(error, Exception):
                thread.on_error(error)
            if READ_FRAMES and not self._is_nested and thread.is_current():
                release_variables()
        finally:
            nesting.inside = self._was_inside
            nesting.in_observer = self._is_nested
        if not self._is_nested:
            thread.seconds += time.perf_counter() - nesting.began
            while nesting.held_back:
                nesting.held_back.pop(next(iter(nesting.held_back)))()
        return is_ours


def start_unlisted(work: Callable[[], None]) -> None:
    """On a thread that `threading` does not list, since a script may join all those at its end."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the job's
        work()

    _thread.start_new_thread(run, ())
