"""Which process and thread train, and as which rank."""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from trainmem.script.events import Broken, Exiting, Joined
from trainmem.script.process.channel import HOST, Channel
from trainmem.script.protocol import Plan, rank_output, rank_terminated


class _Nesting(threading.local):
    inside = False  # a module call, a backward pass or the watcher's own work
    in_watcher = False


class _Unwatched:
    """The watcher's own work is not watched, and its failure is never the script's."""

    def __init__(self, process: "Process") -> None:
        self._process = process

    def __enter__(self) -> None:
        nesting = self._process.nesting
        self._before = nesting.inside, nesting.in_watcher
        nesting.inside = nesting.in_watcher = True

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if isinstance(error, Exception):
            self._process.channel.halt(Broken("".join(traceback.format_exception(error))))
        self._process.nesting.inside, self._process.nesting.in_watcher = self._before


class Process:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self.plan, self.channel = plan, channel
        self.nesting = _Nesting()
        self.rank, self.world_size = 0, 1
        self.trainer: tuple[int, int] | None = None  # the process and the thread that train
        self.finished = self.has_group = False
        self.module_calls = 0  # from outside any module
        self.on_exit: Callable[[], None] = lambda: None
        self._joined = 0  # the process that has told the audit its rank
        self.exiting = False

    def unwatched(self) -> _Unwatched:
        return _Unwatched(self)

    @property
    def trains(self) -> bool:
        """Is this the process that trains, and not one forked from it?"""
        return self.trainer is not None and self.trainer[0] == os.getpid()

    def is_trainer(self) -> bool:
        if self.trainer is None:
            return sys.modules["torch"].utils.data.get_worker_info() is None
        return self.trainer == (os.getpid(), threading.get_ident()) and not self.finished

    def claim(self) -> None:
        """Take the running thread for the one that trains."""
        if not self.trains:
            self.trainer = (os.getpid(), threading.get_ident())
            self.join()

    def join(self) -> None:
        """Tell the audit this process's rank. Asking the process group for it sends nothing."""
        if self._joined == os.getpid():
            return
        import multiprocessing.util

        self._joined, self.exiting = os.getpid(), False
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            self.has_group = True
            self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        elif all(os.environ.get(name, "").isdigit() for name in ("RANK", "WORLD_SIZE")):
            self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.channel.send(Joined(self.rank, self.world_size, HOST, os.getpid()))
        if self.world_size > 1:
            self._keep_own_output()
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)  # skips atexit

    def _keep_own_output(self) -> None:
        """So that a failure can show the output of the rank on which it began."""
        output = rank_output(self.plan.out, self.rank)
        descriptor = os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
        # A launcher ends the others with this signal, so a rank that got it was not the first.
        mark = os.open(rank_terminated(self.plan.out, self.rank), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGTERM, mark, all_threads=False, chain=True)
        show = sys.excepthook

        def report(*error: Any) -> None:
            crashed = _exiting(error[1])
            show(*error)
            self.channel.send(crashed)

        sys.excepthook = report

    def check_alone(self) -> None:
        """Two processes that train as one rank would write over each other's snapshots."""
        try:
            self.plan.file(f"training-{self.rank}").touch(exist_ok=False)
        except FileExistsError:
            self.channel.refuse(
                "More than one process of the command steps an optimizer as the same rank, as in "
                "a job of several stages; audit one stage at a time."
            )

    def _at_exit(self) -> None:
        if self._joined != os.getpid() or self.exiting:
            return
        self.exiting = True
        self.channel.send(_exiting(sys.exception()))  # `mp.spawn` ends a rank inside a handler
        if self.trains and not self.finished:
            with self.unwatched():
                self.on_exit()


def _exiting(error: BaseException | None) -> Exiting:
    if isinstance(error, SystemExit):
        error = (error.__context__ or error) if error.code else None
    by_peer = type(error).__module__ == "torch.distributed" or any(
        backend in str(error).lower() for backend in ("gloo", "nccl")
    )
    return Exiting(time.time(), crashed=error is not None, by_peer=by_peer)
