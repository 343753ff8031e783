"""The command line. Commands import their work when they run, so that --help is quick."""

from typing import Annotated

import typer

from trainmem import __version__
from trainmem.cli import audit, diff, measure, run, simulate, stream, watch

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"trainmem {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    """Find out what a training run remembers."""


app.command()(run.demo)
app.command()(run.run)
app.command()(run.report)
app.command()(audit.audit)
app.command()(watch.watch)
app.command()(measure.measure)
app.command()(diff.diff)
app.command()(stream.stream)
app.command()(simulate.simulate)
