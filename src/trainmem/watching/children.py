"""Keep a watch out of a job's workers and helpers, and to one process for each rank."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmem.watching import TRAINER_VARIABLE


class Children:
    """Until a process has trained, its children may be the job's ranks, and are watched too."""

    def __init__(self, detach: Callable[[], None]) -> None:
        self._detach = detach
        self._are_helpers = False
        self._lock: int | None = None
        os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        if self._are_helpers:
            self._detach()

    def leave_unwatched(self) -> None:
        self._are_helpers = True
        os.environ[TRAINER_VARIABLE] = this_process()

    def watch_again(self) -> None:
        if self._are_helpers:
            self._are_helpers = False
            os.environ.pop(TRAINER_VARIABLE, None)

    @contextmanager
    def starting_workers(self) -> Iterator[None]:
        if self._are_helpers:
            yield
            return
        try:
            self.leave_unwatched()
            yield
        finally:
            self.watch_again()

    def claim(self, folder: Path) -> bool:
        """False if another living process trains as this rank. No fork inherits the lock."""
        if self._lock is None:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder / "training.lock", os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except OSError:  # not every shared file system has locks
            pass
        return True

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def this_process() -> str:
    return f"{os.uname().nodename}:{os.getpid()}"


def is_a_helper() -> bool:
    """Was this process started by one that trains, and is still alive?"""
    host, _, pid = os.environ.get(TRAINER_VARIABLE, "").rpartition(":")
    if host != os.uname().nodename or not pid.isdigit() or int(pid) == os.getpid():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError:
        return False
    return True
