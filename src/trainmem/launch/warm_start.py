"""The audit's side of a warm start: one process imports the libraries, and forks each resume."""

import json
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainmem.launch import processes
from trainmem.launch.commands import DIR, Command
from trainmem.launch.environment import invocation, seed_for
from trainmem.launch.events import Attached, Imported, Kept
from trainmem.launch.plans import Options
from trainmem.launch.protocol import SERVER_VARIABLE
from trainmem.launch.runs import Run

log = logging.getLogger(__name__)
_PATIENCE = 120  # seconds for the imports


class WarmStart:
    """Decides whether `command` can start warm. `folder` is what {dir} stands for."""

    def __init__(
        self,
        entry_point: str,
        command: Command | None,
        options: Options,
        scratch: Path,
        folder: Path,
    ) -> None:
        self._entry_point = entry_point
        self._command = command
        self._options = options
        self._scratch = scratch
        self._folder = folder
        self._server: Server | None = None
        self._modules: list[str] | None = None  # that its program imports
        self._script_draws = False

    @property
    def in_use(self) -> bool:
        return self._server is not None

    def prepare(self, command: Command, run: Run) -> None:
        """Start the server while the first run trains, on another core."""
        if self._server is None and self._command and self._is_same_program(command, run):
            seed = seed_for(self._options, resuming=True)
            words, environment, cwd = invocation(self._command, self._folder, self._options, seed)
            cwd = self._scratch if DIR in self._options.cwd else cwd
            self._server = Server(self._entry_point, words, environment, self._scratch, cwd)

    def learn(self, command: Command, run: Run) -> None:
        self._script_draws |= any(kept.draws for kept in run.all(Kept))
        if self._modules is None and self._is_same_program(command, run):
            imported = run.first(Imported)
            self._modules = imported.modules if imported else []

    def server(self) -> "Server | None":
        if self._server and self._server.is_usable(self._modules or [], self._script_draws):
            return self._server
        return None

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = self._command = None

    def _is_same_program(self, command: Command, run: Run) -> bool:
        """Is this the Python program that the resumes run too, whatever its arguments?"""
        if not (self._command and psutil.LINUX and (attached := run.first(Attached))):
            return False
        program = command.words[: len(command.words) - attached.arguments]
        started = command.filled(self._folder, moved=DIR in self._options.cwd)[0]
        # A wrapper that ends in `exec python` has other words than that Python has.
        seen = attached.words[-len(started) :]
        direct = seen[1:] == started[1:] and Path(seen[0]).name == Path(started[0]).name
        return direct and self._command.words[: len(program)] == program and DIR not in program[-1]


class Server:
    def __init__(
        self,
        entry_point: str,
        words: list[str],
        environment: dict[str, str],
        scratch: Path,
        cwd: Path,
    ) -> None:
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(_PATIENCE)
        self._answers = self._socket.makefile("rb")
        self._usable: bool | None = None
        with far_end:
            environment = {**environment, SERVER_VARIABLE: f"{far_end.fileno()}:{entry_point}"}
            output = scratch / "server.txt"
            self._process = processes.spawn(
                words, environment, cwd, output, pass_fds=[far_end.fileno()]
            )

    def _ask(self, **request: Any) -> Any:
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(self._answers.readline())

    def is_usable(self, modules: list[str], script_draws: bool) -> bool:
        """Have it import `modules`. If that draws from generators that training uses, it is not."""
        if self._usable is None:
            self._usable = False
            try:
                answer = self._ask(modules=modules) if "torch" in modules else {"safe": False}
                self._usable = answer["safe"] and not (answer["drew"] and script_draws)
            except (OSError, ValueError) as error:
                answer = error
            log.debug("Resumes start %s: %r", "warm" if self._usable else "cold", answer)
        return self._usable

    def fork(
        self, words: list[str], environment: dict[str, str], cwd: Path, output: Path
    ) -> "Fork":
        status = output.with_name("status")
        paths = {"cwd": str(cwd), "output": str(output), "status": str(status)}
        return Fork(self._ask(words=words, environment=environment, **paths), status)

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._answers.close()
        self._socket.close()


class Fork:
    """Like a `Popen`. The server is its parent, and writes down its exit status."""

    def __init__(self, pid: int, status: Path) -> None:
        self.pid = pid
        self._status = status

    def poll(self) -> int | None:
        return int(self._status.read_text()) if self._status.exists() else None

    def wait(self) -> None:
        while processes.is_alive(self.pid):
            time.sleep(0.002)
