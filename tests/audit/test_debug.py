"""The folder of --debug, and what the audit says of the things that it leaves out."""

import json
import subprocess
import sys

import pytest
from audit.launchers import SCRIPTS, python_named

import trainmem as tm


def test_the_folder_explains_an_audit(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "not for sending")  # any other would start cold
    result = audit("trainer_class.py", "opt", debug="debug")
    folder = tmp_path / "debug"
    log = (folder / "log.txt").read_text()
    for text in (
        "torch 2.",
        "Found trainer.opt: optimizer",
        "Passed over",
        "put back, the runs agree",
    ):
        assert text in log
    assert json.loads((folder / "result.json").read_text())["runs"] == result.runs
    for number in range(1, result.runs + 1):
        names = {file.name for file in (folder / f"run-{number}").iterdir()}
        assert names == {"plan.json", "output.txt", "events.jsonl"}
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not any("not for sending" in file.read_text() for file in files)


def test_the_folder_explains_a_failure(tmp_path):
    command = [sys.executable, "-c", "print('early words' + '.\\n' * 99); 1 / 0", "{dir}"]
    with pytest.raises(tm.InputError, match="ZeroDivisionError"):
        tm.audit_resume(command, command, debug=tmp_path)
    assert "early words" in (tmp_path / "run-1/output.txt").read_text()
    assert "failed with exit status 1" in (tmp_path / "log.txt").read_text()
    with pytest.raises(tm.InputError, match="not an empty folder"):
        tm.audit_resume(command, command, debug=tmp_path)


def test_what_is_cut_off_or_fails_is_in_the_notes(audit):
    notes = " ".join(audit("out_of_reach.py").notes)
    assert "table (too many entries)" in notes
    assert "failed to put back" in notes and "read-only" in notes


@pytest.mark.slow
def test_a_script_on_python_3_10(tmp_path):
    python = python_named("TRAINMEM_PYTHON_3_10")
    assert b"3.10" in subprocess.check_output([python, "--version"])
    train = [python, SCRIPTS / "stepwise.py", "--out", "{dir}", "--fault", "step"]
    result = tm.audit_resume(train, [*train, "--resume"], cwd=tmp_path)
    assert [(culprit.path, culprit.confirmed) for culprit in result.culprits] == [("step", True)]


@pytest.mark.slow
def test_an_older_python_gets_one_sentence():
    command = [python_named("TRAINMEM_PYTHON_3_9"), "-c", "pass", "{dir}"]
    with pytest.raises(tm.InputError, match=r"ends:\n  \| trainmem needs Python 3.10 .* is 3.9.$"):
        tm.audit_resume(command, command)
