"""The demos of audit, watch and measure, on one script with a planted fault."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer

from trainmem.cli.common import check_out, described, show, working, write_out
from trainmem.errors import InputError

_FAULT = "= in_half_precision("
_GENERATOR = "torch.set_rng_state("


def demo_audit(out: Path, as_json: bool) -> None:
    from trainmem.audit.auditing import audit_resume

    with working():
        check_out(out, "audit")
        scripts = _write_scripts(out)
    results = []
    for name, introduction in scripts.items():
        train = f"{name} --out {{dir}}"
        shown = f'--train "python {train}" --resume "python {train} --resume"'
        typer.echo(f"{introduction}\n$ trainmem audit --impact {shown}\n", err=as_json)
        words = ["OMP_NUM_THREADS=1", sys.executable, *train.split()]
        with working():
            results.append(audit_resume(words, [*words, "--resume"], cwd=out, impact=True))
        typer.echo(f"{results[-1]}\n", err=as_json)
    faulty, corrected = results
    with working():
        write_out(faulty, out, "audit")
    fields = {"faulty": faulty.to_dict(), "corrected": corrected.to_dict()}
    show("To audit your own script, see trainmem audit --help.", fields, as_json)
    raise typer.Exit(0 if any(c.confirmed for c in faulty.culprits) and corrected.passed else 1)


def demo_watch(out: Path, as_json: bool) -> None:
    with working():
        scripts = _write_scripts(out)
        scripts |= _write_forgetful_script(out)
    fields: dict[str, Any] = {}
    jobs = {"faulty": "", "corrected": "", "kept": "--keep rng "}
    for (label, option), (name, introduction) in zip(jobs.items(), scripts.items(), strict=True):
        typer.echo(introduction, err=as_json)
        with working():
            job = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=out)).name  # a new job each time
        watch = f"watch {option}--record {job}/record -- python {name} --out {job}"
        for command in (watch, f"{watch} --resume"):
            typer.echo(f"$ trainmem {command}", err=as_json)
            typer.echo(_trainmem(command, out).stderr, err=as_json, nl=False)
        fields[label] = json.loads(_trainmem(f"report {job}/record --json", out).stdout)
        fields[label]["report"] = out / fields[label]["report"]
        typer.echo(f"Report: {fields[label]['report']}\n", err=as_json)
    show("To watch your own job, see trainmem watch --help.", fields, as_json)
    answers = [[resume["restored"] for resume in life["resumes"]] for life in fields.values()]
    raise typer.Exit(int(answers != [["no"], ["yes"], ["yes"]]))


def demo_measure(out: Path, as_json: bool) -> None:
    from trainmem.measure.reading.loading import load

    with working():
        _write_scripts(out)
    command = "measure backflow --at 80 --repeats 16 --out run -- python train.py --out {dir}"
    typer.echo(
        f"Can two copies of {out / 'train.py'} have equal weights, and take different next steps?\n"
        f"$ trainmem {command}\n",
        err=as_json,
    )
    _trainmem(command, out)
    with working():
        text, fields = described(load(out / "run"), out / "run")
    show(f"{text}\nTo measure your own script, see trainmem measure --help.", fields, as_json)


def _trainmem(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    words = [sys.executable if word == "python" else word for word in command.split()]
    done = subprocess.run(
        [sys.executable, "-m", "trainmem", *words],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        typer.echo(done.stdout + done.stderr, err=True)
        raise typer.Exit(done.returncode)
    return done


def _write_scripts(out: Path) -> dict[str, str]:
    """The faulty script and the corrected one, each with a line that introduces it."""
    lines = Path(__file__).with_name("demo_train.py").read_text().splitlines(keepends=True)
    (number,) = (at for at, line in enumerate(lines, 1) if _FAULT in line)
    _write_script(out / "train.py", "".join(lines))
    _write_script(out / "corrected.py", "".join(lines[: number - 1] + lines[number:]))
    return {
        "train.py": f"{out / 'train.py'} saves a checkpoint with a fault.",
        "corrected.py": f"{out / 'corrected.py'} lacks line {number}, {lines[number - 1].strip()}",
    }


def _write_forgetful_script(out: Path) -> dict[str, str]:
    lines = (out / "corrected.py").read_text().splitlines(keepends=True)
    _write_script(out / "forgetful.py", "".join(line for line in lines if _GENERATOR not in line))
    return {
        "forgetful.py": f"{out / 'forgetful.py'} does not restore its generator. With --keep its "
        "resume is exact all the same."
    }


def _write_script(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and is not the demo's; name another folder with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
