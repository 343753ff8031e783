"""Start a command in a session of its own, and see to it that none of its processes is left."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainmem import privacy
from trainmem.launch.protocol import PLAN_VARIABLE

_LONGEST_OUTPUT = 2**24  # bytes
_TAIL = 15  # lines of a failed command's output
# From here on torchrun reports on itself, at such length that the script's error is out of sight.
_TORCHRUN_REPORT = re.compile(r"\] failed \(exitcode: -?\d+\)")


def spawn(
    words: list[str], environment: dict[str, str], cwd: Path, output: Path, **more: Any
) -> Any:
    with output.open("ab") as file:
        return subprocess.Popen(
            words,
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **more,
        )


def family(process: Any, plan: Path) -> Iterator[psutil.Process]:
    """The process, its descendants, and whatever left them but still carries this run's plan."""
    with suppress(psutil.Error):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            yield from [root, *root.children(recursive=True)]
    for other in psutil.process_iter():
        with suppress(psutil.Error):
            if other.environ().get(PLAN_VARIABLE) == str(plan):
                yield other


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def end(process: Any, plan: Path) -> None:
    """Returns once they are gone, so that the next run finds its ports free."""
    doomed = list(family(process, plan))
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for other in doomed:
        with suppress(psutil.Error):
            other.kill()
    process.wait()
    deadline = time.monotonic() + 10
    while any(is_alive(other.pid) for other in doomed) and time.monotonic() < deadline:
        time.sleep(0.005)


def shorten(path: Path) -> None:
    """Keep only the end of a long output. Its writers append, so they go on from there."""
    if path.stat().st_size > _LONGEST_OUTPUT:
        with path.open("r+b") as file:
            file.seek(-_LONGEST_OUTPUT // 4, os.SEEK_END)
            end = file.read(_LONGEST_OUTPUT // 4)
            file.truncate(0)
        with path.open("ab") as file:
            file.write(b"[trainmem has dropped the earlier output]\n" + end)


def tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 16_000))
        text = privacy.masked_output(file.read().decode(errors="replace"))
    if report := _TORCHRUN_REPORT.search(text):
        text = text[: report.end()]
    return "\n".join(text[-4000:].strip().splitlines()[-_TAIL:])
