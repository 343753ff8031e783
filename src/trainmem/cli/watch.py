"""`trainmem watch`."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainmem import privacy
from trainmem.cli.common import Words, reporting_errors
from trainmem.errors import InputError
from trainmem.launch.protocol import BOOT, START_VARIABLE
from trainmem.watching import RECORD_VARIABLE, STRICT_STATUS, STRICT_VARIABLE
from trainmem.watching.store import Store

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def watch(
    command: Words,
    record: Annotated[
        Path,
        Option(metavar="DIR", help="The record, which all ranks and restarts of the job share."),
    ],
    strict: Annotated[
        bool, Option("--strict", help="End the job with status 4 if a resume has lost state.")
    ] = False,
) -> None:
    """Run a real job as it is, and check each of its resumes, with no rerun.

    The job's log says whether all state came back. `trainmem report DIR` shows its whole life.
    Signals and the exit status pass through.
    """
    paths = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, RECORD_VARIABLE: str(record.absolute())}
    environment[START_VARIABLE] = "trainmem.watching.starting:watch_as_told"
    with reporting_errors():
        try:
            if not strict:
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python has turned off
                os.execvpe(command[0], command, environment)
            status = _run_strictly(command, environment, Store(record, 0))
        except (FileNotFoundError, PermissionError) as error:
            program = privacy.masked_command(command)[0]
            raise InputError(f"{program!r} cannot be started: {error.strerror}.") from None
    raise typer.Exit(status)


def _run_strictly(command: list[str], environment: dict[str, str], store: Store) -> int:
    """As a child, since a launcher such as torchrun hides the status of its ranks."""
    before = store.ended()
    job = subprocess.Popen(command, env={**environment, STRICT_VARIABLE: "1"}, close_fds=False)
    for name in _PASSED_ON:
        # A terminal sends Ctrl-C to the job itself.
        is_typed = name == "SIGINT" and sys.stdin is not None and sys.stdin.isatty()
        signal.signal(
            getattr(signal, name),
            (lambda *_: None) if is_typed else lambda number, _: job.send_signal(number),
        )
    status = job.wait()
    if store.ended() - before:
        return STRICT_STATUS
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status
