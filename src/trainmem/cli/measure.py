"""`trainmem measure`."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from trainmem.cli.common import Json, Words, described, end_cleanly_on_signals, show, working
from trainmem.errors import InputError, check_choice, check_count

if TYPE_CHECKING:
    from trainmem.measure.results.report import Report

QUESTIONS = ("backflow", "attribute", "memory-curve", "impact", "what-if", "order-cost", "spike")
_BUDGET = 600
_STATUS = {"no": 1, "unknown": 3, "yes": 0}  # the worst first


def measure(
    question: Annotated[str, Argument(metavar="QUESTION", help=f"One of: {', '.join(QUESTIONS)}.")],
    command: Words,
    at: Annotated[
        str, Option(metavar="N", help="Branch after the command's Nth update, or at 20,500,2000.")
    ],
    tries: Annotated[
        list[str] | None,
        Option("--try", metavar="CHANGE", help="Such as lr*0.5, beta2=0.95 or 'optimizer reset'."),
    ] = None,
    start_from: Annotated[
        Path | None, Option("--from", help="Start {dir} as a copy of this checkpoint or folder.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="PART", help="Split attribute or memory-curve by layer or slot.")
    ] = None,
    updates: Annotated[
        int | None,
        Option(
            metavar="K",
            help="Train branches on K updates. [default: to the end for a cost, and else 32 or 64]",
        ),
    ] = None,
    repeats: Annotated[
        int | None, Option(metavar="R", help="Make R repeats. [default: until it is settled]")
    ] = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="Go as far, and repeat as often, as fits in so long.")
    ] = _BUDGET,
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
        from trainmem.measure.reading.side_by_side import SideBySide
        from trainmem.measure.results import folder
        from trainmem.measure.tapes.window import PASSES, check_window, sizes_for
        from trainmem.stats.arguments import check_positive

        name = question.lower().replace("_", "-")
        check_choice("question", name, QUESTIONS)
        usual, least = sizes_for(name)
        points = _points(at)
        check_window(points[0], usual if updates is None else updates, least)
        check_window(points[0], points[-1] - points[0] + (updates or usual))
        tries, by = _checked_tries(name, tries or []), _checked_split(name, by)
        check_count("repeats", 1 if repeats is None else repeats)
        for option, value in {"budget": budget, "timeout": timeout, "margin": margin}.items():
            check_positive(option, 1 if value is None else value)
        for place in (scratch, None if "{dir}" in cwd else Path(cwd)):
            if place and not place.is_dir():
                raise InputError(f"There is no folder {place}; check the path.")
        further: list[object] = [value for value in (tries, by, start_from) if value]
        if name in PASSES and budget != _BUDGET:  # it decides how far they go
            further.append(budget)
        asked = repr((command, updates, repeats, cwd, *further)).encode()
        where = "-".join(map(str, points))
        out = out or Path("runs", f"{name}-at-{where}-{zlib.crc32(asked):08x}")
        whole = Question(
            name, repeats, budget, margin, str(out.absolute()), points, tries, by, updates
        )
        if len(points) > 1:
            SideBySide.check_folder(out)
        for point in points:
            folder.check_usable(whole.folder(point), continues=name != "spike")
        parsed = Command.parse("train", command)
        if start_from and not (parsed.mentions_dir or "{dir}" in cwd):
            raise InputError(
                "--from copies the checkpoint into {dir}, so the command has to read it there; put "
                "{dir} or {checkpoint} in the command, or pass --cwd {dir}."
            )
        request = Request(parsed, whole, Options(cwd=cwd, timeout=timeout), scratch, start_from)
        measure_command(request, lambda text: typer.echo(text, err=True))
        results = {f"at {point}": load(whole.folder(point)) for point in points}
        result: Report | SideBySide = results[f"at {points[0]}"]
        if len(points) > 1:
            result = SideBySide(results)
            result.write(out)
    show(*described(result, out), as_json)
    verdicts = {result.manifest["capture"]["faithful"] for result in results.values()}
    raise typer.Exit(next(status for verdict, status in _STATUS.items() if verdict in verdicts))


def _points(text: str) -> list[int]:
    try:
        return sorted({int(part) for part in text.replace(",", " ").split() or [""]})
    except ValueError:
        raise InputError(
            f"--at takes the number of an update, or several as in 20,500,2000, not {text!r}."
        ) from None


def _checked_tries(question: str, tries: list[str]) -> list[str]:
    from trainmem.measure.changes.parsing import parsed

    if question == "what-if" and not tries:
        raise InputError('what-if needs a change, as in --try "lr*0.5" --try beta2=0.95.')
    if tries and question not in ("what-if", "impact"):
        raise InputError(f"--try goes with what-if or impact, and not with {question}.")
    for text in tries:
        parsed(text)
    return list(dict.fromkeys(tries))


def _checked_split(question: str, by: str | None) -> str | None:
    if by is None:
        return None
    if question not in ("attribute", "memory-curve"):
        raise InputError(f"--by goes with attribute or memory-curve, and not with {question}.")
    check_choice("split", by.lower(), ("layer", "slot"))
    return by.lower()
