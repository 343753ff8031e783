import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import studies


@pytest.mark.slow
def test_the_demo_finds_its_fault_and_the_corrected_script_passes(tmp_path):
    done = studies.trainmem("demo", "--audit", "--json", "--out", tmp_path)
    faulty, corrected = json.loads(done.stdout).values()
    (culprit,) = faulty["culprits"]
    assert (done.exit_code, corrected["verdict"]) == (0, "exact")
    assert (culprit["stage"], culprit["effect"]) == ("saved wrong", "harmful")
    assert "exp_avg_sq" in culprit["example"] and culprit["resumed"] == "0"
    assert "Did not pass" in (tmp_path / "report.html").read_text()
    line = int(culprit["saved_at"].rpartition(":")[2])
    assert "torch.save" in (tmp_path / "train.py").read_text().splitlines()[line - 1]


def test_the_demo_replaces_no_script_of_the_users(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    assert "train.py" in studies.refused(studies.trainmem("demo", "--audit", "--out", tmp_path))
    assert (tmp_path / "train.py").read_text() == "mine"


@pytest.mark.slow
def test_the_watch_demo_shows_the_lost_moments_in_the_jobs_log(tmp_path):
    done = studies.trainmem("demo", "--watch", "--out", tmp_path)
    faulty, corrected = done.stdout.split("corrected.py lacks line")
    assert done.exit_code == 0 and "Lost: optimizer" in faulty
    corrected, kept = corrected.split("forgetful.py does not restore")
    assert "all state came back" in corrected and "--keep" not in corrected
    assert "all state came back" in kept and "has put back the generators" in kept


@pytest.mark.slow
def test_the_measure_demo_finds_that_equal_weights_take_different_steps(tmp_path):
    result = json.loads(studies.trainmem("demo", "--measure", "--json", "--out", tmp_path).stdout)
    swapped = next(row for row in result["summary"] if row["condition"] == "transplant")
    assert (result["hidden_memory"], swapped["d1"]) == ("yes", 0) and swapped["d2"] > 0.001


@pytest.mark.slow
def test_the_script_for_the_first_gpu_runs_on_a_cpu(tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "first-gpu"
    environment = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run([script, tmp_path / "sent"], env=environment, check=False)
    summary = (tmp_path / "sent" / "summary.txt").read_text()
    assert (done.returncode, summary.count("ok ")) == (0, 15), summary
