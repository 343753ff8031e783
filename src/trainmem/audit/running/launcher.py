"""Start the watched runs: cold or warm, and one at a time or side by side."""

import fcntl
import json
import math
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from trainmem.audit.running import processes
from trainmem.audit.running.commands import DIR, Command
from trainmem.audit.running.job import Job
from trainmem.audit.running.runs import Run
from trainmem.audit.running.warm_start import Server
from trainmem.errors import InputError
from trainmem.script import protocol
from trainmem.script.events import Attached, Imported, Kept, Note, Refused, Synced, Usage
from trainmem.script.protocol import EVENTS, LIFELINE, MADE, Plan

_BOOT = Path(protocol.__file__).parent / "boot"
_MOST_AT_ONCE = 4
_PROGRESS = 10  # seconds between two lines on a long run


@dataclass(frozen=True)
class Order:
    """One run to make: `command` on a fresh copy of `contents`, until there is `enough`."""

    purpose: str
    command: Command
    contents: Path | None
    settings: dict[str, Any] = field(default_factory=dict)  # of its plan
    enough: Callable[[Run], bool] = lambda run: False

    @property
    def resuming(self) -> bool:
        return self.settings.get("role") in ("resume", "repair")


@dataclass
class Launcher:
    scratch: Path
    cwd: str
    timeout: float
    common: dict[str, Any]  # the settings that every plan has
    announce: Callable[[str], None]
    warm: Command | None = None  # the command to start warm, where that is safe
    width: int = 1  # how many resumes may run side by side
    started: int = 0
    notes: dict[str, None] = field(default_factory=dict)
    _server: Server | None = None
    _modules: list[str] | None = None  # that its program imports
    _draws: bool = False

    def __post_init__(self) -> None:
        (self.scratch / MADE).touch()

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = self.warm = None

    def litter(self) -> list[str]:
        """What the runs made outside scratch, caches and temporary files apart."""
        made = (Path(json.loads(line)) for line in (self.scratch / MADE).read_text().splitlines())
        caches = (Path(tempfile.gettempdir()), Path.home() / ".cache", Path("/dev"))
        return [
            str(path)
            for path in dict.fromkeys(made)
            if path.exists()
            if path.is_relative_to(Path.cwd()) or not any(map(path.is_relative_to, caches))
        ]

    @property
    def dir(self) -> Path:
        """One path for all runs that go alone, since checkpoints and settings may hold it."""
        return self.scratch / "dir"

    def allow_side_by_side(self, resume: Run, checkpoint: Path) -> None:
        """If they share nothing: no GPU, port, path in the checkpoint or file outside scratch."""
        usage = resume.first(Usage)
        if not usage or usage.accelerated or resume.world_size > 1 or self.litter():
            return
        cores = len(psutil.Process().cpu_affinity()) if psutil.LINUX else os.cpu_count() or 1
        by_cores = cores // max(1, math.ceil(usage.cores - 0.2))
        width = min(
            _MOST_AT_ONCE, by_cores, psutil.virtual_memory().available // (2 * usage.memory)
        )
        if width > 1 and not usage.networked and not _mentions(checkpoint, self.dir):
            self.width = width

    def run(self, order: Order) -> Run:
        return self.run_all([order])[0]

    def run_all(self, orders: Sequence[Order]) -> list[Run]:
        runs: list[Run] = []
        for first in range(0, len(orders), self.width):
            runs += self._together(orders[first : first + self.width])
        return runs

    def _together(self, orders: Sequence[Order]) -> list[Run]:
        with ExitStack() as stack:
            jobs = [self._start(order, index, stack) for index, order in enumerate(orders)]
            running, told = list(zip(orders, jobs, strict=True)), time.monotonic()
            while running := [(order, job) for order, job in running if not job.is_over()]:
                order, job = running[0]
                self._warm_up(order, job.run)
                if time.monotonic() - told > _PROGRESS and (
                    seen := job.run.early + job.run.updates
                ):
                    self.announce(f"  at update {seen[-1].update}")
                    told = time.monotonic()
                time.sleep(0.01)
        for job in jobs:
            self.notes.update((note.text, None) for note in job.run.all(Note))
            if refusal := job.run.first(Refused):
                raise InputError(refusal.reason)
        self._learn(orders[0], jobs[0].run)
        if (
            self._server
            and orders[0].resuming
            and jobs[0].run.failed
            and not jobs[0].run.first(Synced)
        ):
            self.close()  # the fork may be the cause
            return self._together(orders)
        return [job.run for job in jobs]

    def _start(self, order: Order, index: int, stack: ExitStack) -> Job:
        self.started += 1
        self.announce(f"run {self.started}: {order.purpose}")
        out, folder = self.scratch / f"run-{self.started}", Path(f"{self.dir}{index or ''}")
        (out / EVENTS).mkdir(parents=True)
        _refill(folder, order.contents)
        settings = {**self.common, **order.settings, "seed": self._seed(order.resuming)}
        knows_dir = order.command.mentions_dir or DIR in self.cwd
        plan = Plan(str(self.scratch), str(folder), str(out), os.uname().nodename, **settings)
        plan = replace(plan, knows_dir=knows_dir)
        lifeline = stack.enter_context(plan.file(LIFELINE).open("w"))
        with suppress(OSError):  # without locks the runs watch for the file's removal
            fcntl.flock(lifeline, fcntl.LOCK_EX)
        stack.callback(plan.file(LIFELINE).unlink)
        words, environment, cwd = self._filled(order.command, folder, plan.seed)
        warm = (
            order.resuming
            and self._server
            and self._server.is_usable(self._modules or [], self._draws)
        )
        environment |= {
            protocol.PLAN_VARIABLE: str(plan.write()),
            protocol.ROOT_VARIABLE: str(os.getpid()),
        }
        try:
            start = self._server.fork if warm and self._server else processes.spawn
            process = start(words, environment, cwd, plan.file("output.txt"))
        except OSError as error:
            raise InputError(
                f"The {order.command.role} command cannot start {words[0]!r}: {error.strerror}."
            ) from None
        job = Job(plan, process, self.timeout, order.enough)
        stack.callback(job.end)
        return job

    def _seed(self, resuming: bool) -> int | None:
        """A real resume is a new process. With one seed for both, what differs there would hide."""
        seed = self.common.get("seed")
        return seed if seed is None or not resuming else (seed + 2**31) % 2**32

    def _filled(
        self, command: Command, folder: Path, seed: int | None
    ) -> tuple[list[str], dict[str, str], Path]:
        moved = DIR in self.cwd
        words, settings = command.filled(folder, moved=moved)
        cwd = Path(self.cwd.replace(DIR, str(folder))).absolute()
        if moved:
            cwd.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, **settings}
        paths = [str(_BOOT), environment.get("PYTHONPATH"), str(Path.cwd()) if moved else None]
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "WANDB_MODE": "disabled",
            "TORCH_COMPILE_DISABLE": "1",
        }
        if seed is not None:
            environment.setdefault("PYTHONHASHSEED", str(seed))
        if self.common.get("deterministic"):
            environment.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        return words, environment, cwd

    def _runs_warm_program(self, order: Order, run: Run) -> bool:
        """Is this the Python program that the resumes run too, whatever its arguments?"""
        if not (self.warm and psutil.LINUX and (attached := run.first(Attached))):
            return False
        words = order.command.words
        program = words[: len(words) - attached.arguments]
        # A wrapper that ends in `exec python` has other words than that Python has.
        started = order.command.filled(self.dir, moved=DIR in self.cwd)[0]
        named = [Path(word).name for word in (*attached.words[-len(started) :][:1], started[0])]
        direct = attached.words[-len(started) :][1:] == started[1:] and named[0] == named[-1]
        return direct and self.warm.words[: len(program)] == program and DIR not in program[-1]

    def _warm_up(self, order: Order, run: Run) -> None:
        """While the first run trains, on another core."""
        if self._server is None and self.warm and self._runs_warm_program(order, run):
            words, environment, cwd = self._filled(self.warm, self.dir, self._seed(True))
            self._server = Server(
                words, environment, self.scratch, self.scratch if DIR in self.cwd else cwd
            )

    def _learn(self, order: Order, run: Run) -> None:
        self._draws |= any(kept.draws for kept in run.all(Kept))
        if self._modules is None and self._runs_warm_program(order, run):
            imported = run.first(Imported)
            self._modules = imported.modules if imported else []


def _refill(folder: Path, contents: Path | None) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    if contents is None:
        folder.mkdir()
    else:
        shutil.copytree(contents, folder, symlinks=True)


def _mentions(folder: Path, path: Path) -> bool:
    for file in folder.rglob("*"):
        if file.is_symlink():
            if file.readlink().is_absolute():
                return True
        elif file.is_file() and file.stat().st_size:
            with (
                file.open("rb") as opened,
                mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                if data.find(os.fsencode(path)) >= 0:
                    return True
    return False
