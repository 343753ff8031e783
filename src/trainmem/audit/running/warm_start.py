"""The audit's side of a warm start: one process imports the libraries, and forks each resume."""

import json
import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmem.audit.running import processes
from trainmem.script.protocol import SERVER_VARIABLE

_PATIENCE = 120  # seconds for the imports


class Server:
    def __init__(
        self, words: list[str], environment: dict[str, str], scratch: Path, cwd: Path
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_PATIENCE)
        self._answers = self._socket.makefile("rb")
        self._usable: bool | None = None
        with theirs:
            environment = {**environment, SERVER_VARIABLE: str(theirs.fileno())}
            output = scratch / "server.txt"
            self._process = processes.spawn(
                words, environment, cwd, output, pass_fds=[theirs.fileno()]
            )

    def _ask(self, **request: Any) -> Any:
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(self._answers.readline())

    def is_usable(self, modules: list[str], script_draws: bool) -> bool:
        """Have it import `modules`. If that draws from generators that training uses, it is not."""
        if self._usable is None:
            self._usable = False
            with suppress(OSError, ValueError):
                answer = self._ask(modules=modules) if "torch" in modules else {"safe": False}
                self._usable = answer["safe"] and not (answer["drew"] and script_draws)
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
        self.pid, self._status = pid, status

    def poll(self) -> int | None:
        return int(self._status.read_text()) if self._status.exists() else None

    def wait(self) -> None:
        while processes.is_alive(self.pid):
            time.sleep(0.002)
