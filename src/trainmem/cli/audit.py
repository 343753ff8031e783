"""`trainmem audit`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainmem.cli.common import Json, Out, show, working, write_out


def audit(
    resume: Annotated[
        str, Option(metavar="CMD", help="The command that continues from the checkpoint in {dir}.")
    ],
    train: Annotated[
        str | None, Option(metavar="CMD", help="The command that trains and saves under {dir}.")
    ] = None,
    after: Annotated[int, Option(metavar="K", help="Audit the first save after update K.")] = 1,
    steps: Annotated[
        int | None, Option(metavar="N", help="Compare N updates, not the whole run.")
    ] = None,
    start_from: Annotated[
        Path | None, Option("--from", help="Start at this existing checkpoint, or output folder.")
    ] = None,
    cwd: Annotated[
        str,
        Option(metavar="DIR", help="Run here. Give {dir} for a script with a fixed output path."),
    ] = ".",
    seed: Annotated[int | None, Option(help="Seed the global generators from outside.")] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Turn on PyTorch's deterministic kernels.")
    ] = False,
    thorough: Annotated[
        bool, Option("--thorough", help="Also test the save's side effects and a second resume.")
    ] = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="Give up on a command with no update for so long.")
    ] = 600,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Does this script resume exactly, and if not, why?

    Runs the commands several times, each with a scratch folder for {dir}, and with wandb off.
    The exit status is 0 for exact, 1 for diverged and 3 for nondeterministic.
    """
    from trainmem.audit.auditing import audit_resume
    from trainmem.audit.result import EXIT_STATUS

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # clears scratch
    with working():
        if out:
            out.mkdir(parents=True, exist_ok=True)  # before the work, in case it cannot be made
        result = audit_resume(
            train,
            resume,
            after=after,
            steps=steps,
            start_from=start_from,
            cwd=cwd,
            seed=seed,
            deterministic=deterministic,
            thorough=thorough,
            timeout=timeout,
            announce=lambda text: typer.echo(text, err=True),
        )
        write_out(result, out, "audit")
    show("" if as_json else str(result), result.to_dict(), as_json)
    raise typer.Exit(EXIT_STATUS[result.verdict])
