"""Keep a changed run's files from programs that the guard cannot follow, such as cp and rsync."""

import inspect
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainmem.launch.process.diversion import Paths, applies
from trainmem.launch.process.guard import Guard
from trainmem.launch.process.overlay import lifted
from trainmem.launch.protocol import DIVERTING, PLAN_VARIABLE
from trainmem.observe.patches import Patches
from trainmem.state.checkpoints.formats import is_checkpoint

_ONLY_ON_OPERANDS = ("cp", "mv", "ln", "rm", "mkdir", "touch")
_SHELL_SYNTAX = re.compile(r"[;&|<>()$`~\n]")
_BETWEEN_NAMES = re.compile(r"""[\s;&|<>()='"]+""")
_DO_NOTHING = ["/bin/sh", "-c", "cat > /dev/null"]  # it takes whatever is piped to it


def install(guard: Guard, patches: Patches) -> None:
    programs = _Programs(guard)
    patches.around(subprocess.Popen, "__init__", programs.popen)
    patches.around(os, "system", programs.system)


class _Programs:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._paths = Paths(guard)
        self._dir = Path(guard.launch.dir)

    def system(self, original: Any, command: Any) -> Any:
        if applies(self._guard) and self._leaves_out(_words(command, shell=True), None, None):
            return 0
        return original(command)

    def popen(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not applies(self._guard):
            original(*args, **kwargs)
            return
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        words = _words(given["args"], shell=given.get("shell", False))
        if self._leaves_out(words, given.get("cwd"), given.get("env")):
            given.update(args=_DO_NOTHING, shell=False, executable=None, cwd=None, env=None)
        original(*call.args, **call.kwargs)

    def _leaves_out(self, words: list[str], cwd: Any, environment: Any) -> bool:
        folder = Path(os.fsdecode(cwd or ".")).absolute()
        environment = os.environ if environment is None else environment
        with lifted():
            if not words or self._is_harmless(words, folder, environment):
                return False
            if not self._is_told_of_files(words, folder, environment):
                return False
        note = (
            "The script hands its files to another program. That was not started in the runs whose "
            "state trainmem changes, since it might copy them to where a job would find them."
        )
        self._guard.channel.note(note)
        os.write(2, f"trainmem: {note}\n".encode())  # in case the script now fails
        return True

    def _is_harmless(self, words: list[str], folder: Path, environment: Mapping[Any, Any]) -> bool:
        program = Path(words[0]).name
        if program.startswith("python"):
            return PLAN_VARIABLE in environment  # then it is guarded too
        operands = [word for word in words[1:] if not re.fullmatch(r"-[-\w]+", word)]
        return program in _ONLY_ON_OPERANDS and all(
            not word.startswith("-") and (folder / word).resolve().is_relative_to(self._dir)
            for word in operands
        )

    def _is_told_of_files(
        self, words: list[str], folder: Path, environment: Mapping[Any, Any]
    ) -> bool:
        if any(self._guard.launch.scratch in word for word in words):
            return True
        names = {*words, *(name for word in words for name in _BETWEEN_NAMES.split(word))}
        if any(self._is_the_runs_own(folder / name) for name in names if name):
            return True
        knows_dir = folder.resolve().is_relative_to(self._dir) or any(
            str(self._dir) in os.fsdecode(value) for value in environment.values()
        )
        return knows_dir and self._has_saved()

    def _is_the_runs_own(self, name: Path) -> bool:
        try:
            path = self._paths.resolve(name, follow=True)
        except OSError:  # the word is no path
            return False
        if path is None:
            return False
        if path.is_relative_to(self._dir) or self._guard.made.temporary.covers(path):
            return os.path.lexists(path)
        return self._guard.overlay.entry(path) != path

    def _has_saved(self) -> bool:
        began = self._guard.launch.file(DIVERTING).stat().st_mtime_ns
        checkpoints = filter(is_checkpoint, self._dir.rglob("*"))
        return any(file.stat().st_mtime_ns >= began for file in checkpoints)


def _words(command: Any, *, shell: bool) -> list[str]:
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    words = [os.fsdecode(word) for word in command]
    if not shell or not words:
        return words
    if len(words) == 1 and not _SHELL_SYNTAX.search(words[0]):
        try:
            return shlex.split(words[0])
        except ValueError:  # the shell will say so
            pass
    return ["sh", "-c", *words]
