"""The commands that make or read a run folder: demo, run and report."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainmem.cli.common import Json, described, show, working
from trainmem.cli.demos import demo_audit, demo_measure, demo_watch
from trainmem.errors import InputError
from trainmem.report.text import counted

if TYPE_CHECKING:
    from trainmem.measure.results.report import Report
    from trainmem.measure.study.plan import StudyPlan

RunFolder = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The run folder; the same command continues it. [default: runs/NAME]"
    ),
]
Seeds = Annotated[int | None, typer.Option(metavar="N", help="How many seeds; more extend a run.")]


def demo(
    out: RunFolder = None,
    seeds: Seeds = None,
    as_json: Json = False,
    audit: Annotated[
        bool, typer.Option("--audit", help="Audit a script whose checkpoint has a fault.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Watch that script save and resume.")
    ] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Measure what that script remembers.")
    ] = False,
) -> None:
    """Show audit, watch or measure on a built-in script.

    Without those options, compare the memory of three optimizers on handwritten digits.
    """
    asked = {"audit": audit, "watch": watch, "measure": measure}
    if names := [name for name in asked if asked[name]]:
        if seeds is not None or names[1:]:
            raise typer.BadParameter("Give one of --audit, --watch, --measure and --seeds.")
        shown = {"audit": demo_audit, "watch": demo_watch, "measure": demo_measure}[names[0]]
        return shown(out or Path("runs", f"demo-{names[0]}"), as_json)
    from trainmem.measure.study.settings import PRESETS

    return run(str(PRESETS / "demo.toml"), out=out, seeds=seeds, workers=1, as_json=as_json)


def run(
    study: Annotated[
        str, typer.Argument(help="A study file, or the preset paper, paper-reduced or demo.")
    ],
    out: RunFolder = None,
    seeds: Seeds = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Use this data in place of the study's."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Local processes. [default: one a GPU, or one a core up to 4, as memory allows]",
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler.")
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep base models here, for other studies too."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the cells with their time and memory.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a grid of measurements, resumably. Exits with 1 if some cells failed."""
    with working():
        from trainmem.measure.study.plan import read_plan
        from trainmem.measure.study.runner import run_study

        typed = data and [_from_here(name) for name in data]
        changes = {name: v for name, v in {"seeds": seeds, "data": typed}.items() if v is not None}
        plan = read_plan(study, changes)
        out = out or Path("runs", plan.name)
        if dry_run:
            text, fields = _dry_run(plan, workers)
        else:
            result = run_study(plan, out, workers=workers, scheduler=scheduler, cache=cache)
            text, fields = described(result, out)
    show(text, fields, as_json)
    raise typer.Exit(int(bool(fields.get("failures"))))


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="A record, or one or more run folders.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the page and figure of several. [default: in runs/]"),
    ] = None,
    interval: Annotated[
        str | None, typer.Option(metavar="NAME", help="t, or pooled-bootstrap.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rebuild a run folder's summary and page, set several side by side, or show a job's life."""
    with working():
        from trainmem.measure.reading.loading import load
        from trainmem.measure.reading.side_by_side import SideBySide
        from trainmem.records.log import folder_of
        from trainmem.watching.life import Life

        result: Report | Life | SideBySide
        folder = folders[0]
        if points := _points_of_a_sweep(folders):
            folders, out = points, out or folder
        if len(folders) > 1:
            result = SideBySide(
                {name: load(path, interval=interval) for name, path in _named(folders)}
            )
            folder = out or Path("runs", f"side-by-side-{zlib.crc32(repr(folders).encode()):08x}")
            result.write(folder)
        elif out:
            raise InputError("--out is for several folders; the page of one is written into it.")
        elif record := folder_of(folder):
            folder = record
            result = Life(folder)
            result.report(folder)
        else:
            result = load(folder, interval=interval)
            result.write_derived(folder)
    show(*described(result, folder), as_json)


def _points_of_a_sweep(folders: list[Path]) -> list[Path]:
    points = [path for path in folders[0].glob("at-*") if path.name[3:].isdigit()]
    is_a_sweep = len(folders) == 1 and len(points) > 1
    return sorted(points, key=lambda path: int(path.name[3:])) if is_a_sweep else []


def _named(folders: list[Path]) -> list[tuple[str, Path]]:
    is_clear = len({folder.name for folder in folders}) == len(folders)
    return [(folder.name if is_clear else str(folder), folder) for folder in folders]


def _from_here(data: str) -> str:
    """Paths in a study file are relative to that file, but a typed one is relative to us."""
    from trainmem.zoo.data import BUILT_IN

    return data if data in BUILT_IN else str(Path(data).expanduser().absolute())


def _dry_run(plan: "StudyPlan", workers: int | None) -> tuple[str, dict[str, Any]]:
    from trainmem.measure.study.estimate import estimate
    from trainmem.measure.study.runner import usual_workers
    from trainmem.report.tables import table_text

    table, workers = estimate(plan), workers or usual_workers(plan)
    minutes, memory = table["minutes"].sum() / workers, table["memory_gb"].max()
    text = (
        f"{table_text(table.round(2))}\n\nAbout {minutes:,.1f} minutes with "
        f"{counted(workers, 'worker')}, "
        f"and up to {memory:.1f} GB each. That is for the loop engine and no early stop"
        f"{', and for the pilot alone' if plan.study.precision else ''}."
    )
    return text, {
        "cells": table.to_dict("records"),
        "minutes": minutes,
        "memory_gb": memory,
        "workers": workers,
    }
