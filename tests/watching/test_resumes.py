"""What a watched job says of its resumes."""

import json
import shutil
from pathlib import Path

import pytest
import studies
import torch
from watching.jobs import apart, run, train, watched

import trainmem as tm
from trainmem.watching.life import Life


def resumes(folder):
    found = Life(folder / "record").to_dict()["resumes"]
    return [(each["restored"], {loss["carrier"] for loss in each["lost"]}) for each in found]


@pytest.mark.parametrize("until", [4, 6], ids=["ends at the save", "lives on"])
@pytest.mark.parametrize(
    ("word", "carriers"),
    [
        ("complete", set()),
        ("optimizer", {"optimizer", "schedule"}),
        ("schedule", {"schedule"}),
        ("weights", {"weights", "buffers"}),
        ("rng", {"rng"}),
        ("position", {"data"}),
        ("loader", {"data"}),
    ],
)
def test_what_the_load_leaves_out_is_named(tmp_path, capsys, until, word, carriers):
    run(tmp_path, word, until=until)
    assert capsys.readouterr().err.startswith("trainmem: Watching net, optimizer, schedule")
    run(tmp_path, word, resume=4)
    assert resumes(tmp_path) == [("no" if carriers else "yes", carriers)]
    said = capsys.readouterr().err
    assert said.count("Resumed from the save after update 4") == 1 and len(said.splitlines()) <= 6


@pytest.mark.parametrize("storage", ["bucket", "pickle", "background"])
def test_any_storage_works(tmp_path, storage):
    run(tmp_path, storage, until=6)
    run(tmp_path, storage, resume=4, until=9)
    run(tmp_path, storage, "rng", resume=8)
    assert resumes(tmp_path) == [("yes", set()), ("no", {"rng"})]


def test_the_report_has_the_whole_life(tmp_path, capsys):
    run(tmp_path, until=10)
    run(tmp_path, resume=4, until=6)
    run(tmp_path, until=2)
    said = capsys.readouterr().err
    assert "A later save, after update 8" in said and "starts over" in said and "total" not in said
    life = json.loads(studies.trainmem("report", tmp_path / "record", "--json").stdout)
    assert [save["step"] for save in life["saves"]] == [4, 8]
    assert (life["updates"], life["repeated_updates"], life["started_over"]) == (14, 4, [3])
    assert (life["resumes"][0]["restored"], life["resumes"][0]["later_save"]) == ("yes", 8)
    assert "done twice" in (tmp_path / "record" / "report.html").read_text()


def test_a_save_that_was_not_watched_is_never_called_restored(tmp_path):
    train(tmp_path, until=4)
    run(tmp_path, resume=4, until=6)
    assert resumes(tmp_path) == [("unknown", set())]
    assert "To update 6." in str(Life(tmp_path / "record"))


def test_diff_and_stream_read_the_record(tmp_path):
    folders = [tmp_path / name for name in ("whole", "right", "wrong")]
    for folder, words in zip(folders, [None, (), ("rng",)], strict=True):
        folder.mkdir()
        run(folder, until=60 if words is None else 6)
        if words is not None:
            run(folder, *words, resume=4)
    whole, right, wrong = (folder / "record" for folder in folders)
    assert tm.diff(whole, right).equal
    assert (tm.diff(whole, wrong).first_step, tm.diff(whole, wrong).carrier) == (5, "rng")
    assert studies.trainmem("stream", whole, "--column", "loss").exit_code == 0


def test_diff_compares_a_watched_job_with_a_recorders(tmp_path):
    def job(folder, spoiled_at=None):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        recorder = tm.Recorder(folder, model, optimizer)
        for step in range(1, 7):
            (model(torch.randn(4)) * (2 if step == spoiled_at else 1)).backward()
            optimizer.step()
            recorder.log(step)

    apart(watched(tmp_path)(job), tmp_path / "same")
    job(tmp_path / "other", spoiled_at=4)
    assert tm.diff(tmp_path / "record", tmp_path / "same").equal
    difference = tm.diff(tmp_path / "record", tmp_path / "other")
    assert (difference.first_step, difference.carrier) == (4, "weights")


def test_the_record_holds_no_text_of_the_script_or_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    run(tmp_path)
    files = [path for path in (tmp_path / "record").rglob("*") if path.is_file()]
    assert len(files) > 5 and not any(b"hunter2" in path.read_bytes() for path in files)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_record_opens_and_goes_on(tmp_path, version):
    """The checkpoint is stored too, so these resumes are compared with the stored fingerprint."""
    shutil.copytree(Path(__file__).with_name(f"job-{version}"), tmp_path, dirs_exist_ok=True)
    assert resumes(tmp_path) == [("no", {"rng"})]
    run(tmp_path, resume=4, until=5)
    run(tmp_path, "schedule", resume=4, until=5)
    assert resumes(tmp_path) == [("no", {"rng"}), ("yes", set()), ("no", {"schedule"})]


def test_updates_are_not_compared_with_those_of_another_torch(tmp_path, monkeypatch):
    run(tmp_path, until=6)
    monkeypatch.setattr(torch, "__version__", "9.0")
    dropout = torch.nn.functional.dropout  # another version draws its masks in another way
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda *args: dropout(dropout(*args), 0.1))
    run(tmp_path, resume=4, until=6)
    run(tmp_path, "rng", resume=4, until=6)
    assert resumes(tmp_path) == [("yes", set()), ("no", {"rng"})]
