"""`trainmem audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainmem.cli.common import (
    Json,
    Out,
    check_out,
    end_cleanly_on_signals,
    show,
    working,
    write_out,
)


def audit(
    resume: Annotated[
        str,
        Option(metavar="CMD", help="The command that resumes from {dir}, or from {checkpoint}."),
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
    allow: Annotated[
        str,
        Option(
            metavar="WHAT", help="Accept these carriers and paths, as in noise,rng,ema.updates."
        ),
    ] = "",
    signal: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Send this signal after update K, and audit the save it causes."
        ),
    ] = None,
    no_repair: Annotated[
        bool, Option("--no-repair", help="List the suspects from two runs, without proof.")
    ] = False,
    impact: Annotated[
        bool, Option("--impact", help="Also measure what each cause does to the loss.")
    ] = False,
    scratch: Annotated[
        Path | None, Option(metavar="DIR", help="Put scratch here. All machines must see it.")
    ] = None,
    no_fork: Annotated[
        bool, Option("--no-fork", help="Start every run cold, importing its libraries anew.")
    ] = False,
    debug: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep each run's output and a log of every decision here."),
    ] = None,
    resize: Annotated[
        bool, Option("--resize", help="The resume has other ranks, micro-batches or workers.")
    ] = False,
    crash: Annotated[
        bool, Option("--crash", help="Also test a kill at each moment of a save.")
    ] = False,
    budget: Annotated[
        int | None,
        Option(metavar="RUNS", help="Stop after so many runs, and report what is known."),
    ] = None,
    keep: Annotated[
        str, Option(metavar="WHAT", help="Prove that watch --keep with these is enough: rng,data.")
    ] = "",
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Does this script's resume restore everything, and if not, what is lost?

    Runs the commands several times, each with a scratch folder for {dir}, and with wandb off.
    The exit status is 0 if all is restored or allowed; else 1, or 3 if the script does not repeat.
    """
    from trainmem.audit.auditing import audit_resume

    end_cleanly_on_signals()
    with working():
        check_out(out, "audit")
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
            allow=allow,
            signal=signal,
            repair=not no_repair,
            impact=impact,
            scratch=scratch,
            fork=not no_fork,
            debug=debug,
            resize=resize,
            crash=crash,
            budget=budget,
            keep=keep,
        )
        write_out(result, out, "audit")
    show("" if as_json else str(result), result.to_dict(), as_json)
    raise typer.Exit(result.exit_status)
