"""`trainmem measure`."""

import zlib
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainmem.cli.common import Json, Words, described, end_cleanly_on_signals, show, working
from trainmem.errors import InputError, check_choice, check_count

QUESTIONS = ("backflow", "attribute", "memory-curve", "impact", "order-cost", "spike")
_STATUS = {"yes": 0, "no": 1, "unknown": 3}


def measure(
    question: Annotated[str, Argument(metavar="QUESTION", help=f"One of: {', '.join(QUESTIONS)}.")],
    command: Words,
    at: Annotated[int, Option(metavar="N", help="Branch after the command's Nth update.")],
    updates: Annotated[
        int | None,
        Option(metavar="K", help="Record K updates to train on. [default: 32, or 64 for a spike]"),
    ] = None,
    repeats: Annotated[
        int | None, Option(metavar="R", help="Make R repeats. [default: until it is settled]")
    ] = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="Without --repeats, add none after so long.")
    ] = 300,
    margin: Annotated[float | None, Option(help="The size of an effect that matters.")] = None,
    cwd: Annotated[
        str,
        Option(metavar="DIR", help="Run here. Give {dir} for a script with a fixed output path."),
    ] = ".",
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="Give up on a command with no update for so long.")
    ] = 600,
    scratch: Annotated[
        Path | None, Option(metavar="DIR", help="Put scratch here. All machines must see it.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The run folder; the same command continues it. [default: in runs/]"
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """What does this script's training remember, and does it matter?

    Records the script's own updates and replays them on branched states. The command runs twice,
    with wandb off, and {dir} in it stands for a scratch folder. The exit status is 0 if the replay
    is the script's own step, 1 if it is not, and 3 if that cannot be told.
    """
    end_cleanly_on_signals()
    with working():
        from trainmem.launch.commands import Command
        from trainmem.launch.plans import Options, Question
        from trainmem.measure.command.running import Request, measure_command
        from trainmem.measure.reading.loading import load
        from trainmem.measure.results import folder
        from trainmem.measure.tapes.window import check_window, sizes_for
        from trainmem.stats.arguments import check_positive

        name = question.lower().replace("_", "-")
        check_choice("question", name, QUESTIONS)
        usual, least = sizes_for(name)
        check_window(at, usual if updates is None else updates, least)
        check_count("repeats", 1 if repeats is None else repeats)
        for option, value in {"budget": budget, "timeout": timeout, "margin": margin}.items():
            check_positive(option, 1 if value is None else value)
        for place in (scratch, None if "{dir}" in cwd else Path(cwd)):
            if place and not place.is_dir():
                raise InputError(f"There is no folder {place}; check the path.")
        asked = repr((command, updates, repeats, cwd)).encode()
        out = out or Path("runs", f"{name}-at-{at}-{zlib.crc32(asked):08x}")
        folder.check_usable(out, continues=name != "spike")
        request = Request(
            Command.parse("train", command),
            Question(name, repeats, budget, margin, str(out.absolute())),
            at,
            updates,
            Options(cwd=cwd, timeout=timeout),
            scratch,
        )
        measure_command(request, lambda text: typer.echo(text, err=True))
        result = load(out)
    show(*described(result, out), as_json)
    raise typer.Exit(_STATUS[result.manifest["capture"]["faithful"]])
