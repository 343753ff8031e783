"""Run a job under `--strict`: as a child, since a launcher may hide its ranks' status.

The job must get each signal once. One that is sent to this process alone has to be passed on. One
that is sent to the whole group, by a terminal or by a scheduler, has reached the job already. A
second child, the witness, tells the two apart: it gets only those of the second kind.
"""

import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from trainmem.watching import ENDED, LOOKED, STRICT_STATUS, STRICT_VARIABLE
from trainmem.watching.telling import say

# These cannot be caught, stop or continue a process by themselves, or report a fault of its own.
_NOT_PASSED_ON = ("KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "CHLD", "PIPE", "WINCH", "URG")
_FAULTS = ("SEGV", "BUS", "FPE", "ILL")
_SAME_SIGNAL = 0.1  # seconds within which the witness has got one too
_NOT_LOOKED_AT = (
    "The watch saw no update of a torch optimizer in this command, so --strict does not pass it. "
    "Python must get its environment: no -I, -E or -S, and PYTHONPATH kept."
)


def run_strictly(command: list[str], environment: dict[str, str], record: Path) -> int:
    """Returns the job's exit status, or minus the signal that ended it."""
    record.mkdir(parents=True, exist_ok=True)
    marks = Path(tempfile.mkdtemp(prefix="strict-", dir=record.absolute()))
    try:
        status = _run(command, {**environment, STRICT_VARIABLE: str(marks)})
        left = os.listdir(marks)  # noqa: PTH208
    finally:
        shutil.rmtree(marks, ignore_errors=True)
    if ENDED in left:
        return STRICT_STATUS
    if not status and LOOKED not in left:
        say(_NOT_LOOKED_AT)
        return STRICT_STATUS
    return status


def _run(command: list[str], environment: dict[str, str]) -> int:
    left_alone = {getattr(signal, f"SIG{name}") for name in (*_NOT_PASSED_ON, *_FAULTS)}
    # The job inherits what is ignored now, as under nohup.
    numbers = {
        int(number)
        for number in signal.valid_signals() - left_alone
        if signal.getsignal(number) != signal.SIG_IGN
    }
    received = _reported_through_a_pipe(numbers | {signal.SIGCHLD})
    job = subprocess.Popen(command, env=environment, close_fds=False)
    witnessed, lifeline, witness = _start_witness(job.pid, numbers)
    witnessed_at: dict[int, float] = {}
    received_at: dict[int, float] = {}
    while job.poll() is None:
        readable = select.select([received, witnessed], [], [], 0.01 if received_at else None)[0]
        for pipe in readable:
            times = received_at if pipe == received else witnessed_at
            times.update(dict.fromkeys(set(os.read(pipe, 512)) & numbers, time.monotonic()))
        for number, when in list(received_at.items()):
            if abs(witnessed_at.get(number, -1.0) - when) < _SAME_SIGNAL:
                del received_at[number]
            elif time.monotonic() > when + _SAME_SIGNAL:
                del received_at[number]
                job.send_signal(number)
    os.kill(witness, signal.SIGKILL)
    os.waitpid(witness, 0)
    os.close(lifeline)
    return job.returncode


def _reported_through_a_pipe(numbers: set[int]) -> int:
    """Returns the end from which each signal's number can be read, as one byte."""
    reading, writing = os.pipe()
    _report_to(writing, numbers)
    return reading


def _report_to(pipe: int, numbers: set[int]) -> None:
    os.set_blocking(pipe, False)
    signal.set_wakeup_fd(pipe)
    for number in numbers:
        signal.signal(number, lambda *_: None)


def _start_witness(job: int, numbers: set[int]) -> tuple[int, int, int]:
    """It also takes the job along if this process is killed, which closes the lifeline."""
    witnessed, report = os.pipe()
    is_alive, lifeline = os.pipe()
    if witness := os.fork():
        return witnessed, lifeline, witness
    try:
        os.close(lifeline)
        _report_to(report, numbers)
        os.read(is_alive, 1)
        with suppress(ProcessLookupError):
            os.kill(job, signal.SIGKILL)
    finally:
        os._exit(0)
