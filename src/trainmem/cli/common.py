"""What all commands share: --json, --out, and exit status 2 for every failure."""

import json
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainmem import privacy
from trainmem.errors import InputError, TrainmemWarning
from trainmem.files import check_writable, to_json, write_atomically
from trainmem.report.page import PAGE_FILE, is_page

if TYPE_CHECKING:
    from trainmem.report.base import BaseResult

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
Words = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND", help="The training command, unedited.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write report.html and the JSON here.")
]


# With "format", this key tells a command's own JSON from another file of the same name.
_OWN_KEY = {"stream": "missing", "simulate": "scenario", "diff": "equal", "audit": "verdict"}


@contextmanager
def reporting_errors() -> Iterator[None]:
    """End any failure with status 2, since 1 means "they differ". It also works as a decorator."""
    try:
        yield
    except (typer.Exit, typer.Abort, typer.BadParameter):
        raise
    except (InputError, OSError) as error:
        typer.echo(f"error: {privacy.masked_data(str(error))}", err=True)
        raise typer.Exit(2) from None
    except Exception:
        typer.echo(privacy.masked_data(traceback.format_exc()), err=True, nl=False)
        typer.echo(
            "error: This is a bug in trainmem, unless the traceback ends in your own code. "
            "Please report it, with the traceback.",
            err=True,
        )
        raise typer.Exit(2) from None


@contextmanager
def working() -> Iterator[None]:
    """Wrap a command's work. Standard output is kept for the result alone."""
    with reporting_errors(), warnings.catch_warnings(), redirect_stdout(sys.stderr):
        show = warnings.showwarning

        def show_plainly(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, TrainmemWarning):
                typer.echo(f"warning: {privacy.masked_data(str(message))}", err=True)
            else:
                show(message, category, *rest, **named)

        warnings.showwarning = show_plainly
        yield


def end_cleanly_on_signals() -> None:
    """So that scratch is cleared, and no run is left behind."""
    for ending in (member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")):
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))


def check_out(folder: Path | None, command: str) -> None:
    """Refuse an --out that cannot be written, or that would replace a file of the user's.

    Call it inside `working()`, before the work starts.
    """
    if folder is None:
        return
    check_writable(folder)
    page, data = folder / PAGE_FILE, folder / f"{command}.json"
    for file, is_ours in ((page, is_page(page)), (data, _is_result(data, command))):
        if os.path.lexists(file) and not is_ours:
            raise InputError(
                f"{file} was not written by trainmem, and --out would replace it; move it, or "
                "choose another folder."
            )


def _is_result(file: Path, command: str) -> bool:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and {"format", _OWN_KEY[command]} <= content.keys()


def write_out(result: Any, folder: Path | None, command: str) -> None:
    if folder is not None:
        check_out(folder, command)  # again, since the work may have been long
        write_atomically(folder / f"{command}.json", to_json(result.to_dict()))
        typer.echo(f"Report: {result.report(folder / PAGE_FILE)}", err=True)


@reporting_errors()
def show(text: str, data: Mapping[str, Any], as_json: bool) -> None:
    typer.echo(to_json(data) if as_json else text)


def described(result: "BaseResult", folder: Path) -> tuple[str, dict[str, Any]]:
    page = folder / PAGE_FILE
    return f"{result}\n\nReport: {page}", {**result.to_dict(), "report": page}
