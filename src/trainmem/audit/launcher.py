"""Starts the watched processes, one at a time, and sees to it that none is left behind."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from trainmem.audit.commands import DIR, Command
from trainmem.audit.runs import Run
from trainmem.errors import InputError
from trainmem.script.protocol import MADE, PLAN_VARIABLE, Plan

_BOOT = Path(__file__).parents[1] / "script" / "boot"
_LAST_EVENTS = ("bounded", "refused", "broken")
_TAIL = 15  # lines of a failed command's output


def spawn(words: list[str], environment: dict[str, str], cwd: Path, output: Path) -> Any:
    with output.open("wb") as file:
        return subprocess.Popen(
            words,
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


@dataclass
class Launcher:
    scratch: Path
    cwd: str
    timeout: float
    common: dict[str, Any]  # the settings that every plan has
    announce: Callable[[str], None]
    started: int = 0
    notes: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        (self.scratch / MADE).touch()

    def litter(self) -> list[str]:
        """A note on what the runs made outside scratch, caches and temporary files apart."""
        made = (Path(json.loads(line)) for line in (self.scratch / MADE).read_text().splitlines())
        caches = (Path(tempfile.gettempdir()), Path.home() / ".cache", Path("/dev"))
        left = [
            str(path)
            for path in dict.fromkeys(made)
            if path.exists()
            if path.is_relative_to(Path.cwd()) or not any(map(path.is_relative_to, caches))
        ]
        more = f" and {len(left) - 3} more" * (len(left) > 3)
        return [f"The runs left {', '.join(left[:3])}{more} outside scratch."] if left else []

    @property
    def dir(self) -> Path:
        """One path for all runs, since checkpoints and settings may hold it."""
        return self.scratch / "dir"

    def run(
        self,
        purpose: str,
        command: Command,
        contents: Path | None,
        enough: Callable[[Run], bool] = lambda run: False,
        **settings: Any,
    ) -> Run:
        """Run `command` on a fresh copy of `contents`, to its end or until there is `enough`."""
        self.started += 1
        self.announce(f"run {self.started}: {purpose}")
        out = self.scratch / f"run-{self.started}"
        out.mkdir()
        self._refill(contents)
        knows_dir = command.mentions_dir or DIR in self.cwd
        plan = Plan(
            str(self.scratch),
            str(self.dir),
            str(out),
            knows_dir=knows_dir,
            **self.common,
            **settings,
        )
        run = Run(str(out))
        plan.events.touch()
        with plan.lifeline.open("w") as lifeline:
            fcntl.flock(lifeline, fcntl.LOCK_EX)
            process = self._start(command, plan)
            try:
                self._follow(process, plan, run, enough)
            finally:
                _end(process, plan)
        run.output = _tail(out / "output.txt")
        self.notes.update((note["text"], None) for note in run.events["note"])
        if refusal := run.first("refused"):
            raise InputError(refusal["reason"])
        return run

    def _refill(self, contents: Path | None) -> None:
        if self.dir.exists():
            shutil.rmtree(self.dir)
        if contents is None:
            self.dir.mkdir()
        else:
            shutil.copytree(contents, self.dir, symlinks=True)

    def _start(self, command: Command, plan: Plan) -> Any:
        moved = DIR in self.cwd
        words, settings = command.filled(self.dir, moved=moved)
        cwd = Path(self.cwd.replace(DIR, str(self.dir)))
        if moved:
            cwd.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, **settings}
        paths = [str(_BOOT), environment.get("PYTHONPATH"), str(Path.cwd()) if moved else None]
        environment |= {
            PLAN_VARIABLE: str(plan.write()),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "WANDB_MODE": "disabled",
            "TORCH_COMPILE_DISABLE": "1",
        }
        if plan.seed is not None:
            environment.setdefault("PYTHONHASHSEED", str(plan.seed))
        if plan.deterministic:
            environment.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        try:
            return spawn(words, environment, cwd, Path(plan.out, "output.txt"))
        except OSError as error:
            raise InputError(
                f"The {command.role} command cannot start {words[0]!r}: {error.strerror}."
            ) from None

    def _follow(self, process: Any, plan: Plan, run: Run, enough: Callable[[Run], bool]) -> None:
        heard, unfinished = time.monotonic(), b""
        with plan.events.open("rb") as events:
            while True:
                status = process.poll()
                *lines, unfinished = (unfinished + events.read()).split(b"\n")
                for event in map(json.loads, lines):
                    run.events[event["event"]].append(event)
                    heard = time.monotonic()
                if any(run.events[name] for name in _LAST_EVENTS):
                    return
                run.status, run.hung = status, time.monotonic() - heard > self.timeout
                if status is not None or run.hung or (lines and enough(run)):
                    return
                time.sleep(0.03)


def _end(process: Any, plan: Plan) -> None:
    """Kill the command's process group, and whatever left it but still carries this run's plan."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    mark = str(Path(plan.out, "plan.json"))
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.environ().get(PLAN_VARIABLE) == mark:
                other.kill()
    process.wait()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4000))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-_TAIL:])
