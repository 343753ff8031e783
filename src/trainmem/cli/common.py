"""What all commands share: --json, and one sentence with exit status 2 for a user's mistake."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from trainmem.errors import InputError, TrainmemWarning
from trainmem.files import to_json, write_atomically

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write report.html and the JSON here.")
]


@contextmanager
def working() -> Iterator[None]:
    """Wrap a command's work. Standard output is kept for the result alone."""
    with warnings.catch_warnings(), redirect_stdout(sys.stderr):
        show = warnings.showwarning

        def show_plainly(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, TrainmemWarning):
                typer.echo(f"warning: {message}", err=True)
            else:
                show(message, category, *rest, **named)

        warnings.showwarning = show_plainly
        try:
            yield
        except (InputError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2) from None


def write_out(result: Any, folder: Path | None, command: str) -> None:
    if folder is not None:
        write_atomically(folder / f"{command}.json", to_json(result.to_dict()))
        typer.echo(f"Report: {result.report(folder / 'report.html')}", err=True)


def show(text: str, data: Mapping[str, Any], as_json: bool) -> None:
    typer.echo(to_json(data) if as_json else text)
