"""Follow one running command: read its events, copy its checkpoint, and tell when it is over."""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainmem.audit.running import processes
from trainmem.audit.running.runs import Run
from trainmem.checkpoints.formats import is_checkpoint
from trainmem.errors import InputError
from trainmem.script.events import (
    Broken,
    Exiting,
    Holding,
    Joined,
    Refused,
    StoppedEarly,
    Synced,
    Update,
)
from trainmem.script.protocol import (
    COPIED,
    EVENTS,
    SAVE_BEGAN,
    Plan,
    decoded,
    rank_output,
    rank_terminated,
)

_QUIET = 0.5  # seconds without a change, after which a save in the background counts as written
_NO_WRITER = 60  # seconds that such a save may take to begin
_GRACE = 3  # seconds for the other ranks, once one has failed
_LEAST_FREE = 2**16  # bytes


class Job:
    def __init__(
        self, plan: Plan, process: Any, timeout: float, enough: Callable[[Run], bool]
    ) -> None:
        self.plan, self.process, self.run = plan, process, Run(plan.out)
        self._timeout, self._enough = timeout, enough
        self._read: dict[Path, int] = {}  # bytes of each process's events
        self._ranks: dict[Path, int] = {}
        self._heard = time.monotonic()
        self._failures: dict[int, float] = {}  # when each rank was seen to fail
        self._listing: tuple[Any, float] = (None, 0.0)

    def is_over(self) -> bool:
        run, status = self.run, self.process.poll()
        news = self._read_events()
        if shutil.disk_usage(self.plan.scratch).free < _LEAST_FREE:
            raise InputError(
                f"The disk that holds {self.plan.scratch} is full; name a folder with more room "
                "with --scratch."
            )
        self._copy_checkpoint()
        if run.first(Refused) or run.first(Broken) or self._has_stopped_early():
            return True
        run.status, run.hung = status, time.monotonic() - self._heard > self._timeout
        if self._a_rank_has_failed() and status is None:
            run.status = 1
        return run.status is not None or run.hung or (news and self._enough(run))

    def _read_events(self) -> bool:
        news = False
        for path in sorted(self.plan.file(EVENTS).iterdir()):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                *lines, _ = file.read().split(b"\n")
            self._read[path] = self._read.get(path, 0) + sum(len(line) + 1 for line in lines)
            for event in map(decoded, lines):
                if isinstance(event, Joined):
                    self._ranks[path] = event.rank
                self.run.add(self._ranks.get(path, 0), event)
                news, self._heard = True, time.monotonic()
        return news

    def _has_stopped_early(self) -> bool:
        """Every rank stops after the same update. One that found a save stops alone."""
        run = self.run
        if not (stopped := set(run.by_rank(StoppedEarly))):
            return False
        if not run.first(Synced):
            return not self.plan.signal or self._is_written(since=0)
        return len(stopped | set(run.by_rank(Exiting))) >= run.world_size

    def _copy_checkpoint(self) -> None:
        run, plan = self.run, self.plan
        if not run.first(Holding) or plan.file(COPIED).exists():
            return
        if plan.save_point and plan.save_point.trigger:
            began = plan.file(SAVE_BEGAN).stat().st_mtime_ns
            if not self._is_written(began):
                return
            run.files = sorted(self._checkpoints(began))
        elif not run.on_all_ranks(Holding):
            return
        shutil.copytree(plan.dir, run.checkpoint, symlinks=True)
        plan.file(COPIED).touch()
        self._heard = time.monotonic()

    def _checkpoints(self, since: int) -> dict[str, tuple[int, int]]:
        found = {}
        for path in Path(self.plan.dir).rglob("*"):
            with suppress(FileNotFoundError):  # a writer may rename it just now
                status = path.stat()
                if status.st_mtime_ns >= since and not path.is_symlink() and is_checkpoint(path):
                    found[str(path.relative_to(self.plan.dir))] = status.st_size, status.st_mtime_ns
        return found

    def _is_written(self, since: int) -> bool:
        """Are there new checkpoint files, which have stopped changing and are open nowhere?"""
        listing, now = self._checkpoints(since), time.monotonic()
        if listing != self._listing[0]:
            self._listing = listing, now
        if not listing and now - self._listing[1] > _NO_WRITER:
            raise InputError(
                "The save in the background did not come again in the next training run; make the "
                "script save after a fixed number of updates, not by the clock."
            )
        if not listing or now - self._listing[1] < _QUIET:
            return False
        files = {str(Path(self.plan.dir, name)) for name in listing}
        for process in processes.family(self.process, self.plan.file("plan.json")):
            with suppress(psutil.Error):
                if any(
                    f.path in files and getattr(f, "mode", "w") != "r" for f in process.open_files()
                ):
                    return False
        return True

    def _a_rank_has_failed(self) -> bool:
        """The others would wait for it in a collective, and not every launcher ends them."""
        run, now = self.run, time.monotonic()
        if run.world_size == 1 or self.plan.signal:
            return False
        exits = run.by_rank(Exiting)
        for rank, (*_, joined) in run.by_rank(Joined).items():
            crashed = any(each.crashed for each in exits.get(rank, ()))
            local = joined.host == self.plan.host
            if crashed or (local and rank not in exits and not processes.is_alive(joined.pid)):
                self._failures.setdefault(rank, now)
        # A rank may also leave by `os._exit` when all is done, and then the others stay busy.
        return (
            bool(self._failures) and now - max(self._heard, min(self._failures.values())) > _GRACE
        )

    def end(self) -> None:
        processes.end(self.process, self.plan.file("plan.json"))
        run = self.run
        run.output = processes.tail(self.plan.file("output.txt"))
        if run.world_size > 1:
            run.failed_rank = self._first_to_fail() if run.failed else None
            own = processes.tail(rank_output(self.plan.out, run.failed_rank or 0))
            # `mp.spawn` prints a rank's traceback in the parent.
            run.output = own if "Traceback" in own else "\n".join(filter(None, (own, run.output)))

    def _first_to_fail(self) -> int:
        run, exits = self.run, self.run.by_rank(Exiting)
        ranks = range(run.world_size)
        if run.hung:  # the one that has got least far
            updates = run.by_rank(Update)
            return min(ranks, key=lambda rank: (len(updates.get(rank, ())), rank not in exits))
        # The others crash in their next collective, or their launcher kills them without a word.
        own = [
            (e.time, r) for r, each in exits.items() for e in each if e.crashed and not e.by_peer
        ]
        told = [r for r in ranks if processes.tail(rank_terminated(self.plan.out, r))]
        silent = [rank for rank in ranks if rank not in exits]
        vanished = [(self._failures.get(r, math.inf), r) for r in silent if r not in told]
        ended = [(e.time, r) for r, each in exits.items() for e in each]
        return min(own or vanished or ended or [(0, 0)])[1]
