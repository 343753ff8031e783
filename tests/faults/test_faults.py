"""One table of faults and correct twins. Both commands agree, or the watch cannot tell."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from audit.launchers import audit_script

from trainmem.watching.life import Life

JOB = Path(__file__).with_name("job.py")
# Each case, the carrier that its load loses, and whether a watch can tell after a save and an exit.
TABLE = [
    ("complete", None, True),
    ("exponential", None, True),
    ("loader+fixed", None, True),
    ("unsaved-buffer+fixed", None, False),
    ("moments", "optimizer", True),
    ("schedule", "schedule", True),
    ("scaler", "scaler", True),
    ("buffers", "buffers", True),
    ("unsaved-buffer", "buffers", False),
    ("average", "average", True),
    ("average-count", "average", True),
    ("generator", "rng", True),
    ("own-generator", "rng", True),
    ("position", "data", True),
    ("loader", "data", True),
    ("assigned", "wiring", True),
    ("eval-mode", "other", False),
    ("counter", "other", False),
]
ENDS = {"lives on": "12", "ends at the save": "6"}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """The verdict on each case's resume, by the case and by how its first life ended."""
    folders, commands = {}, []
    for case, *_ in TABLE:
        for end, until in ENDS.items():
            folders[case, end] = folder = tmp_path_factory.mktemp("job")
            words = ["--out", str(folder), "--fault", case]
            commands += [[*words, "--until", until], [*words, "--resume"]]
    subprocess.run([sys.executable, JOB, "--watch", json.dumps(commands)], check=True)
    return {key: Life(folder / "record").to_dict()["resumes"] for key, folder in folders.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("case", "carrier", "is_told_after_an_exit"), TABLE)
def test_the_audit_and_the_watch_agree(watched, case, carrier, is_told_after_an_exit):
    restored = "no" if carrier else "yes"
    result = audit_script(JOB, case, steps=3)
    assert result.restored == restored, result
    assert [culprit.carrier for culprit in result.culprits] == ([carrier] if carrier else [])
    for end in ENDS:
        (resume,) = watched[case, end]
        if end == "lives on" or is_told_after_an_exit:
            assert resume["restored"] == restored, (end, resume)
            assert {loss["carrier"] for loss in resume["lost"]} == {carrier} - {None}, (end, resume)
        else:
            assert resume["restored"] in (restored, "unknown"), (end, resume)
