"""Without Landlock, no changed run starts before an unchanged one has written nothing unseen."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import trainmem as tm
from trainmem.launch import listing, rehearsal
from trainmem.launch.commands import Command
from trainmem.launch.events import Rehearsing
from trainmem.launch.plans import Options
from trainmem.launch.process.made import MadePaths
from trainmem.launch.process.rehearsing import _paths_in
from trainmem.launch.protocol import output_mark
from trainmem.launch.runs import Run

SCRIPTS = Path(__file__).parent / "scripts"
NATIVE = [sys.executable, str(SCRIPTS / "native_writer.py")]
WRITERS = [sys.executable, str(SCRIPTS / "writers.py")]
MEASURE = [sys.executable, "-m", "trainmem", "measure", "backflow", "--at", "2", "--updates", "9"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.chdir(folder)
    paths = [str(SCRIPTS / "without_landlock"), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    monkeypatch.setattr(rehearsal, "_MOST_WAIT", 0.01)
    return folder


def write(name, content=b"more"):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as opened:
        opened.write(content)


def begin(tmp_path, *named, words=("python",), tell=lambda text: None):
    """A rehearsal whose script has begun to train, and its run."""
    (scratch := tmp_path / "home/scratch").mkdir()
    run = Run(str(scratch / "run-1"))
    witness = rehearsal.Rehearsal(Command("train", words), Options(), scratch, tell)
    arrive(witness, run, 0, named)
    return witness, run


def arrive(witness, run, rank, named=(), written=()):
    paths = Path(run.folder).with_name(f"paths-{rank}.json")
    paths.write_text(json.dumps([named, written], default=str))
    run.add(rank, Rehearsing(str(Path.cwd()), str(paths), [str(Path.cwd() / "cache")]))
    assert not witness.follow(run) and not paths.exists()


@pytest.mark.parametrize(
    "name",
    [
        "new.bin",
        "old/deep/old.bin",
        "new/deep/new.bin",
        "linked/new.bin",
        "../named/deep/new.bin",
        "../in-command/new.bin",
        "../beside/model-7.bin",
        ".named/new.bin",
    ],
)
def test_a_file_that_is_written_unseen_is_named(tmp_path, home, name):
    for old in ("old/deep", "../far", "../named/deep", "../beside", "../in-command", ".named"):
        write(f"{old}/old.bin")
    (home / "linked").symlink_to(tmp_path / "far")
    (home / "old/circle").symlink_to(home)
    named = (tmp_path / "named", tmp_path / "beside/model-", home / ".named")
    witness, run = begin(tmp_path, *named, words=(f"OUT={tmp_path}/in-command", "python"))
    write(name)
    assert f"wrote to {Path(name).resolve()} out of" in witness.objection(run)


def test_a_new_file_shows_in_a_folder_that_is_too_large_to_list(tmp_path, home, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_IN_ANOTHER", 2)
    for name in "abc":
        write(f"many/{name}")
    os.utime("many", (0, 0))
    witness, run = begin(tmp_path)
    assert witness.objection(run) is None
    write("many/d")
    assert f"wrote to {home / 'many'} out of" in witness.objection(run)


def test_what_holds_no_state_is_no_objection(tmp_path, home):
    for name in ("printed.log", "removed", ".git/index"):
        write(name)
    witness, run = begin(tmp_path)
    MadePaths(home / "scratch").temporary.add(home / "store")
    for name in ("scratch/a", "cache/a", "__pycache__/a.pyc", ".git/index", "store", "x.db-shm"):
        write(name)
    write("printed.log", b"late\n" + output_mark(run.folder) + b"loss 0.3\n")
    (home / "removed").unlink()
    (home / "empty").mkdir()
    assert witness.objection(run) is None


def test_a_file_that_changes_without_the_script_is_another_jobs(tmp_path, home):
    witness, run = begin(tmp_path, tell=lambda text: write("slurm-7.out"))
    write("slurm-7.out")
    write("best.bin")
    assert f"wrote to {home / 'best.bin'} out of" in witness.objection(run)


def test_a_rank_that_begins_late_hides_no_write_and_may_log_until_then(tmp_path, home):
    witness, run = begin(tmp_path)
    write("best.bin")
    write("rank-1.log")
    arrive(witness, run, 1, written=[home / "rank-1.log"])
    assert f"wrote to {home / 'best.bin'} out of" in witness.objection(run)


def test_a_rehearsal_that_fails_or_never_trains_shows_nothing(tmp_path, home):
    witness, run = begin(tmp_path)
    run.status = 1
    assert "has failed" in witness.objection(run)
    idle = rehearsal.Rehearsal(Command("train", ("python",)), Options(), tmp_path, print)
    assert "has failed" in idle.objection(Run(str(tmp_path), status=0))


def test_the_scripts_paths_are_found_in_its_variables_its_source_and_its_environment(monkeypatch):
    monkeypatch.setenv("SAVE_TO", "/from/environment")
    code = compile("def save(): return f'/in/source/{0}', os.environ['SAVE_TO']", "train", "exec")
    config = SimpleNamespace(trainer={"out": [Path("/in/config")]}, name="adam")
    frame = SimpleNamespace(f_code=code, f_locals={"config": config}, f_globals={})
    assert {"/from/environment", "/in/source", "/in/config"} <= set(_paths_in([frame]))


@pytest.mark.slow
def test_measure_refuses_a_script_that_writes_unseen(tmp_path, home, monkeypatch):
    (far := tmp_path / "far").mkdir()
    monkeypatch.setenv("WRITES_TO", str(far / "best.bin"))
    done = subprocess.run([*MEASURE, "--", *NATIVE, "-"], capture_output=True, text=True)
    assert done.returncode == 2 and f"wrote to {far / 'best.bin'}" in done.stderr
    assert len((far / "best.bin").read_text().split()) == 1  # the rehearsal's
    assert not list(home.iterdir())


@pytest.mark.slow
def test_measure_goes_on_with_a_script_whose_writes_are_diverted(home):
    wrapper = ["sh", "-c", f"{shlex.join(WRITERS)} - | tee -a printed.log"]
    command = [*MEASURE, "--repeats", "2", "--out", "ours", "--", *wrapper]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("rehearsing") == 1, done.stderr
    assert tm.load("ours").manifest["capture"]["faithful"] == "yes"
    assert not [*home.glob("best-*"), *home.glob("checkpoints/*")]


@pytest.mark.slow
def test_an_audit_makes_no_repair_if_the_script_writes_unseen(home, monkeypatch):
    monkeypatch.setenv("WRITES_TO", "best.bin")
    result = tm.audit_resume([*NATIVE, "{dir}"], [*NATIVE, "{dir}", "resume"])
    assert result.restored == "no" and not result.trials and not result.budget_ended
    assert [(c.carrier, c.confirmed) for c in result.culprits] == [("optimizer", False)]
    assert "No repair was safe" in str(result) and str(home / "best.bin") in "".join(result.notes)
    # Two training runs, the resume and the rehearsal.
    assert len((home / "best.bin").read_text().split()) == 4


@pytest.mark.slow
def test_an_audit_repairs_once_that_output_goes_to_scratch(home):
    train = ["WRITES_TO={dir}/best.bin", *NATIVE, "{dir}"]
    result = tm.audit_resume(train, [*train, "resume"])
    assert [culprit.carrier for culprit in result.culprits if culprit.confirmed] == ["optimizer"]
    assert not list(home.iterdir())
