import json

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
