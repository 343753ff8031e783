"""`trainmem demo --audit`: audit a script with a planted fault, and then the corrected script."""

import sys
from pathlib import Path

import typer

from trainmem.cli.common import check_out, show, working, write_out
from trainmem.errors import InputError

_FAULT = "= in_half_precision("


def demo_audit(out: Path, as_json: bool) -> None:
    from trainmem.audit.auditing import audit_resume

    lines = Path(__file__).with_name("demo_train.py").read_text().splitlines(keepends=True)
    (number,) = (at for at, line in enumerate(lines, 1) if _FAULT in line)
    scripts = {"train.py": lines, "corrected.py": lines[: number - 1] + lines[number:]}
    introductions = (
        f"{out / 'train.py'} saves a checkpoint with a fault. This audits it:",
        f"{out / 'corrected.py'} lacks line {number}, {lines[number - 1].strip()}",
    )
    results = []
    with working():
        check_out(out, "audit")
        for name, text in scripts.items():
            _write_script(out / name, "".join(text))
    for name, introduction in zip(scripts, introductions, strict=True):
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


def _write_script(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and is not the demo's; name another folder with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
