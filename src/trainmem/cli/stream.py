"""`trainmem stream`."""

from pathlib import Path
from typing import Annotated

import typer

from trainmem.cli.common import Json, Out, check_out, show, working, write_out
from trainmem.errors import InputError


def stream(
    file: Annotated[
        Path,
        typer.Argument(
            help="A table, a text log, a record, a Trainer checkpoint or TensorBoard events."
        ),
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(help="The labels or numbers to analyse; repeat it to join labels."),
    ] = None,
    group: Annotated[str | None, typer.Option(help="The column that tells runs apart.")] = None,
    time: Annotated[str | None, typer.Option(help="The column that orders the rows.")] = None,
    action: Annotated[
        str | None, typer.Option(help="The column of actions: judge the environment alone.")
    ] = None,
    done: Annotated[
        str | None, typer.Option(help="The column that is true where an episode really ends.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(help="A numeric column whose mean gets an error bar.")
    ] = None,
    bins: Annotated[
        str | None, typer.Option(help="Cut numbers into this many bins, or at edges like 0.0,2.5.")
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(help="A label that means no value, such as NA.")
    ] = None,
    order: Annotated[
        int, typer.Option(help="How many past states the fitted Markov chain reads.")
    ] = 1,
    max_order: Annotated[int, typer.Option(help="The highest order to look for.")] = 4,
    seed: Annotated[int, typer.Option(help="For the Monte Carlo p-values.")] = 0,
    numeric: Annotated[
        bool, typer.Option("--numeric", help="Treat whole numbers as measurements, not labels.")
    ] = False,
    labels: Annotated[
        bool, typer.Option("--labels", help="Treat floats as labels, not measurements.")
    ] = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find the memory in a logged column of labels, losses or rewards."""
    with working():
        check_out(out, "stream")
        from trainmem.streams import analysis

        result = analysis.stream(
            file,
            column=column,
            group=group,
            time=time,
            action=action,
            done=done,
            value=value,
            bins=_bins(bins),
            missing=missing or (),
            order=order,
            max_order=max_order,
            seed=seed,
            numeric=numeric,
            labels=labels,
        )
        text, data = str(result), result.to_dict()
        write_out(result, out, "stream")
    show(text, data, as_json)


def _bins(text: str | None) -> int | list[float] | None:
    if text is None:
        return None
    try:
        return int(text) if text.strip().isdigit() else [float(edge) for edge in text.split(",")]
    except ValueError:
        raise InputError(
            f"--bins takes a count such as 4, or edges such as 0.0,2.5, not {text!r}."
        ) from None
