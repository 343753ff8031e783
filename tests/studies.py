"""Small study files, and the command line run in this process."""

import json

from typer.testing import CliRunner

from trainmem.cli import app

SMALL = """
data = "digits"
models = "mlp"
optimizers = ["momentum", "adamw"]
train_rows = 300
stages = 1
seeds = 2
repeats = 3
probe = 40
batch_size = 16
"""


def write(folder, *lines, base=SMALL):
    """A study file in which `lines` replace the small study's lines with the same key."""
    keys = {line.split()[0] for line in lines}
    kept = [line for line in base.split("\n") if line and line.split()[0] not in keys]
    (folder / "study.toml").write_text("\n".join([*kept, *lines]), encoding="utf-8")
    return folder / "study.toml"


def trainmem(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def run(folder, *lines, options=(), out="out"):
    return trainmem(
        "run", write(folder, *lines), "--out", folder / out, "--workers", 1, "--json", *options
    )


def succeeded(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refused(result):
    assert (result.exit_code, result.stdout) == (2, "") and result.stderr.count("\n") == 1
    return result.stderr
