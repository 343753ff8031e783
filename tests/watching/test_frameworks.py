"""Unedited frameworks raise the alarms that an audit confirms, and no others."""

import shutil
import subprocess
import sys

import pytest
from audit.launchers import SCRIPTS, python_named

from trainmem.watching.life import Life

pytestmark = pytest.mark.slow


def lost(folder, script, fault, python=sys.executable):
    watch = [sys.executable, "-m", "trainmem", "watch", "--record", folder / "record", "--"]
    (out := folder / "out").mkdir()
    train = [*watch, python, SCRIPTS / script, "--out", out, "--fault", fault]
    subprocess.run(train, capture_output=True, check=True)
    if script == "with_trainer.py":  # as if it had been killed after update 10
        for later in (12, 14):
            shutil.rmtree(out / f"checkpoint-{later}")
    done = subprocess.run([*train, "--resume"], capture_output=True, text=True, check=True)
    (resume,) = Life(folder / "record").to_dict()["resumes"]
    assert resume["restored"] != "unknown", done.stderr
    return {loss["carrier"] for loss in resume["lost"]}


@pytest.mark.parametrize(
    ("script", "fault", "carriers"),
    [
        ("with_accelerate.py", "none", set()),
        ("with_accelerate.py", "average", {"average"}),
        ("with_trainer.py", "none", set()),
        ("with_trainer.py", "data", {"data"}),
    ],
)
def test_a_framework(tmp_path, script, fault, carriers):
    assert lost(tmp_path, script, fault) == carriers


@pytest.mark.parametrize(("fault", "carriers"), [("zero+2", set()), ("zero+3+lost", {"optimizer"})])
def test_deepspeed(tmp_path, fault, carriers):
    assert (
        lost(tmp_path, "parallel.py", fault, python_named("TRAINMEM_PYTHON_DEEPSPEED")) == carriers
    )


@pytest.mark.parametrize(("fault", "carriers"), [("early", set()), ("early+dropout", {"rng"})])
def test_lightning(tmp_path, fault, carriers):
    assert lost(tmp_path, "with_lightning.py", fault) == carriers
