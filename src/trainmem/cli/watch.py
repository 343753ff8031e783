"""`trainmem watch`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainmem.cli.common import Words, reporting_errors
from trainmem.errors import InputError
from trainmem.keeping.choice import parse_kept
from trainmem.launch.protocol import BOOT, START_VARIABLE
from trainmem.state.allowing import parse_allowed
from trainmem.watching import (
    ALLOW_VARIABLE,
    EVENTS_VARIABLE,
    KEEP_VARIABLE,
    RECORD_VARIABLE,
    ROOT_VARIABLE,
    STRICT_VARIABLE,
    TO_THE_LOG,
    TRAINER_VARIABLE,
)


def watch(
    command: Words,
    record: Annotated[
        Path,
        Option(metavar="DIR", help="The record, which all ranks and restarts of the job share."),
    ],
    strict: Annotated[
        bool,
        Option("--strict", help="End with status 4 if a resume has lost state, or went unseen."),
    ] = False,
    allow: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Accept known losses: carriers or paths, as rng,ema.updates."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Store these beside each save, and put them back: rng,data."),
    ] = None,
    events: Annotated[
        str | None,
        Option(metavar="FILE", help="Append a JSON line for each resume and jump; - for the log."),
    ] = None,
) -> None:
    """Run a real job as it is, and check each of its resumes, with no rerun.

    The job's log says whether all state came back. `trainmem report DIR` shows its whole life.
    Signals and the exit status pass through.
    """
    # A job that submits itself again hands its own environment on.
    of_another_watch = (STRICT_VARIABLE, ROOT_VARIABLE, TRAINER_VARIABLE)
    environment = {name: text for name, text in os.environ.items() if name not in of_another_watch}
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        START_VARIABLE: "trainmem.watching.starting:watch_as_told",
        RECORD_VARIABLE: str(record.absolute()),
    }
    with reporting_errors():
        environment[ALLOW_VARIABLE] = os.fsencode(",".join(parse_allowed(allow or ()))).hex()
        environment[KEEP_VARIABLE] = os.fsencode(",".join(parse_kept(keep or ()))).hex()
        environment[EVENTS_VARIABLE] = os.fsencode(_destination(events)).hex()
        try:
            if not strict:
                _become(command, environment)
            from trainmem.watching.strict import run_strictly

            status = run_strictly(command, environment, record)
        except (FileNotFoundError, PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InputError(
                f"{error.filename or command[0]} cannot be used: {error.strerror}."
            ) from None
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


def _destination(events: str | None) -> str:
    if not events or events == TO_THE_LOG:
        return events or ""
    file = Path(events).absolute()
    if file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--events takes a file in a folder that exists, or -, and not {events}.")
    return str(file)


def _become(command: list[str], environment: dict[str, str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has turned off
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, {**environment, ROOT_VARIABLE: str(os.getpid())})
