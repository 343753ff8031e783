"""The audit's side of a warm start: a server imports a program's libraries, and forks each run.

The first audit of a program trains cold, which shows what the program imports. Its servers then
wait for this process's next audit of that program, as in a test suite. That one starts all warm.
"""

import atexit
import json
import logging
import os
import signal
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from trainmem.launch import processes
from trainmem.launch.commands import DIR, Command
from trainmem.launch.environment import invocation, seed_for
from trainmem.launch.events import Attached, Imported, Kept
from trainmem.launch.plans import Options, Plan, ReferencePlan, ResumingPlan
from trainmem.launch.protocol import SERVER_VARIABLE
from trainmem.launch.runs import Run

log = logging.getLogger(__name__)
_PATIENCE = 120  # seconds for the imports
_REAPING = 5  # seconds for the server to write down an exit status
_MOST_WAITING = 3  # programs
# The forks of one server order their sets alike, which would hide a fault that real processes
# show. So runs that are compared with each other come from different servers.
Lane = Literal["reference", "other training", "resume"]


@dataclass(eq=False)
class WarmProgram:
    """A Python program that a command starts directly, whatever its arguments."""

    words: tuple[str, ...]
    surroundings: tuple[object, ...]  # all else that its start depends on
    modules: list[str] | None = None  # that it imports; known once a run has ended
    servers: dict[Lane, "Server"] = field(default_factory=dict)

    def is_run_by(self, command: Command) -> bool:
        return command.words[: len(self.words)] == self.words

    def close(self) -> None:
        while self.servers:
            self.servers.popitem()[1].close()


_waiting: list[WarmProgram] = []  # for the next audit, the longest unused first
os.register_at_fork(after_in_child=_waiting.clear)


@atexit.register
def _close_waiting() -> None:
    while _waiting:
        _waiting.pop().close()


class WarmStart:
    """Decides which runs start warm. Without `resume` none does. `folder` stands for {dir}."""

    def __init__(
        self,
        entry_point: str,
        resume: Command | None,
        options: Options,
        scratch: Path,
        folder: Path,
    ) -> None:
        self._entry_point = entry_point
        self._resume = resume if psutil.LINUX else None
        self._options = options
        self._scratch = scratch
        self._folder = folder
        self.is_on = True
        self._script_draws = False
        self._program = self._take_waiting()
        self._trains_warm = self._program is not None

    def prepare(self, command: Command, run: Run) -> None:
        """Start the resumes' server while the first run trains, on another core."""
        if self._program is None and (words := self._program_words(command, run)):
            self._program = WarmProgram(words, self._surroundings(words))
            self._start_server(self._program, "resume")

    def learn(self, command: Command, run: Run) -> None:
        self._script_draws |= any(kept.draws for kept in run.all(Kept))
        program = self._program
        if program and program.modules is None and program.is_run_by(command):
            imported = run.first(Imported)
            program.modules = imported.modules if imported else []

    def server(self, command: Command, plan: Plan) -> "Server | None":
        """The one to fork this run from, or None if it has to start cold."""
        program = self._program
        lane = _lane_of(plan)
        if not (self.is_on and program and program.modules and program.is_run_by(command)):
            return None
        if lane != "resume" and not self._trains_warm:
            return None
        if lane not in program.servers:
            self._start_server(program, lane)
        server = program.servers[lane]
        server.preload(program.modules)
        # A fork does not repeat the random draws of the imports.
        needs_the_draws = lane != "resume" or self._script_draws
        if not server.can_fork or (server.imports_draw and needs_the_draws):
            return None
        return server

    def close(self) -> None:
        """Only a script's servers wait. An edit to a module could not be noticed."""
        program, self._program = self._program, None
        if program is None:
            return
        can_fork = all(server.can_fork for server in program.servers.values())
        if not can_fork or self._edited_at(program.words) is None:
            program.close()
            return
        if len(_waiting) >= _MOST_WAITING:
            # One that was audited only once has only the resumes' server, and goes first.
            least_used = min(_waiting, key=lambda waiting: len(waiting.servers))
            _waiting.remove(least_used)
            least_used.close()
        _waiting.append(program)

    def _take_waiting(self) -> WarmProgram | None:
        for program in list(_waiting):
            is_same = program.surroundings == self._surroundings(program.words)
            if is_same and self._resume and program.is_run_by(self._resume):
                _waiting.remove(program)
                if all(server.is_alive for server in program.servers.values()):
                    return program
                program.close()
        return None

    def _edited_at(self, words: tuple[str, ...]) -> int | None:
        """None if the program is no file."""
        folder = "." if DIR in self._options.cwd else self._options.cwd
        try:
            return Path(folder, words[-1]).stat().st_mtime_ns
        except OSError:
            return None

    def _surroundings(self, words: tuple[str, ...]) -> tuple[object, ...]:
        options = self._options
        environment = dict(os.environ)
        environment.pop("PYTEST_CURRENT_TEST", None)  # another in each test, and read by no import
        paths = [*words, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
        folders = None
        if DIR in options.cwd or not all(map(os.path.isabs, paths)):
            folders = (Path.cwd(), options.cwd)
        edited = self._edited_at(words)
        return self._entry_point, environment, folders, edited, options.seed, options.deterministic

    def _program_words(self, command: Command, run: Run) -> tuple[str, ...] | None:
        """The command without its arguments, if that is a Python program that resumes run too."""
        if not (self._resume and (attached := run.first(Attached))):
            return None
        words = command.words[: len(command.words) - attached.arguments]
        started = command.filled(self._folder, moved=DIR in self._options.cwd)[0]
        # A wrapper that ends in `exec python` has other words than that Python has.
        seen = attached.words[-len(started) :]
        is_direct = seen[1:] == started[1:] and Path(seen[0]).name == Path(started[0]).name
        if is_direct and self._resume.words[: len(words)] == words and DIR not in words[-1]:
            return words
        return None

    def _start_server(self, program: WarmProgram, lane: Lane) -> None:
        seed = seed_for(self._options, resuming=lane == "resume")
        command = Command("resume", program.words)
        words, environment, cwd = invocation(command, self._folder, self._options, seed)
        if DIR in self._options.cwd:
            cwd = self._scratch
        output = self._scratch / "server.txt"
        program.servers[lane] = Server(self._entry_point, words, environment, cwd, output)


def _lane_of(plan: Plan) -> Lane:
    if isinstance(plan, ResumingPlan):
        return "resume"
    return "reference" if isinstance(plan, ReferencePlan) else "other training"


class Server:
    """A process that has started as the program, and forks before it comes to the script."""

    def __init__(
        self,
        entry_point: str,
        words: list[str],
        environment: dict[str, str],
        cwd: Path,
        output: Path,
    ) -> None:
        self.can_fork = False  # known after `preload`, as is the next
        self.imports_draw = False
        self._has_preloaded = False
        self._word_count = len(words)
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(_PATIENCE)
        self._answers = self._socket.makefile("rb")
        with far_end:
            environment = {**environment, SERVER_VARIABLE: f"{far_end.fileno()}:{entry_point}"}
            self._process = processes.spawn(
                words, environment, cwd, output, pass_fds=[far_end.fileno()]
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _ask(self, **request: Any) -> Any:
        # If Ctrl-C comes between a request and its answer, the next would get the wrong one.
        could_fork, self.can_fork = self.can_fork, False
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(self._answers.readline())
        self.can_fork = could_fork
        return answer

    def preload(self, modules: list[str]) -> None:
        if self._has_preloaded or "torch" not in modules:
            return
        self._has_preloaded = True
        try:
            answer = self._ask(modules=modules)
        except (OSError, ValueError) as error:
            log.debug("No run can start warm: %r", error)
            return
        log.debug("The server for warm starts has imported the libraries: %r", answer)
        self.can_fork = answer["safe"]
        self.imports_draw = answer["drew"]

    def fork(
        self, words: list[str], environment: dict[str, str], cwd: Path, output: Path
    ) -> "Fork":
        status = output.with_name("status")
        paths = {"cwd": str(cwd), "output": str(output), "status": str(status)}
        arguments = words[self._word_count :]
        return Fork(self._ask(arguments=arguments, environment=environment, **paths), status)

    def close(self) -> None:
        if self.is_alive:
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
        # The server may outlive the scratch folder, and must not write there as that is deleted.
        deadline = time.monotonic() + _REAPING
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
