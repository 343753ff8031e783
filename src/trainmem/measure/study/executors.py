"""Where tasks run: in this process, in local worker processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any

from trainmem.errors import InputError, require


class Here(Executor):
    """Runs each task at once. The others extend it with where, and how many at a time."""

    in_process = True

    @property
    def capacity(self) -> int:
        return 1

    def share(self, value: Any) -> Any:
        """What to pass in place of a large value that many tasks need."""
        return value

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **named))
        except Exception as error:
            future.set_exception(error)
        return future


class Processes(Here):
    """A pool of one for each worker, so that a worker's death costs only its own task."""

    in_process = False

    def __init__(self, count: int, gpus: int) -> None:
        self._context, self._gpus = multiprocessing.get_context("spawn"), gpus
        self._theirs, self._ours = self._context.Pipe(duplex=False)
        self._pools = [self._pool(index) for index in range(count)]
        self._latest: list[Future[Any] | None] = [None] * count

    def _pool(self, index: int) -> ProcessPoolExecutor:
        gpu = index % self._gpus if self._gpus else None
        return ProcessPoolExecutor(1, self._context, _start_worker, (self._theirs, gpu))

    @property
    def capacity(self) -> int:
        return len(self._pools)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        index = next(i for i, future in enumerate(self._latest) if future is None or future.done())
        try:
            future = self._pools[index].submit(function, *arguments, **named)
        except BrokenProcessPool:
            self._pools[index] = self._pool(index)
            future = self._pools[index].submit(function, *arguments, **named)
        self._latest[index] = future
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if any(future and not future.done() for future in self._latest):
            self._ours.close()
        for pool in self._pools:
            pool.shutdown()
        self._ours.close()


def _start_worker(lifeline: Connection, gpu: int | None) -> None:
    def leave_with_the_parent() -> None:
        lifeline.poll(None)  # returns once the parent closes its end, or is killed
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # standard output is for the result alone
    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    if gpu is not None:
        import torch

        torch.cuda.set_device(gpu)


class Cluster(Here):
    """Dask runs a dead worker's tasks again by itself."""

    in_process = False

    def __init__(self, address: str) -> None:
        try:
            self._client = require("distributed", "cluster").Client(
                address, timeout=15, set_as_default=False
            )
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answered at {address} ({error}).") from error
        except TypeError as error:  # Dask's way of saying that it has no certificate
            raise InputError(
                f"Dask cannot connect to {address} ({error}); for TLS, set the "
                "DASK_DISTRIBUTED__COMM__TLS__ variables that the manual's studies page lists."
            ) from error
        if not self._client.nthreads():
            print(f"trainmem: waiting for workers to join {address}.", file=sys.stderr)
        self._executor = self._client.get_executor(pure=False)

    @property
    def capacity(self) -> int:
        return 2 * max(1, len(self._client.nthreads()))

    def share(self, value: Any) -> Any:
        # A task's result, not `scatter`, which could not be restored after its worker dies.
        return self._quietly(self._client.submit, _same, _Opaque(value), pure=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        return self._quietly(self._executor.submit, function, *arguments, **named)

    @staticmethod
    def _quietly(submit: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # there is no shared disk
            return submit(*arguments, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._executor.shutdown(wait=False)
        self._client.close()


class _Opaque:
    """Keeps Dask from searching a value for tasks of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _same(held: _Opaque) -> Any:
    return held.value
