"""What all commands share: --out, and the exit status of a failure."""

import json

import pytest
from typer.testing import CliRunner

from trainmem.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text("state\na\nb\na\n")
    return tmp_path / "log.csv"


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        ("stream", "report.html", "<p>mine</p>"),
        ("stream", "stream.json", '{"format": 1}'),
        ("stream", "stream.json", "[1, 2"),
        ("simulate", "simulate.json", '["format", "scenario"]'),
    ],
)
def test_out_refuses_a_users_file_before_the_work(tmp_path, command, name, content):
    (tmp_path / name).write_text(content)
    ran = run(command, "absent", "--out", tmp_path)
    assert ran.exit_code == 2 and f"{name} was not written by trainmem" in ran.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: content}


def test_out_replaces_its_own_files_and_must_be_a_folder(log, tmp_path):
    for seed in (0, 1):
        assert run("stream", log, "--seed", seed, "--out", tmp_path / "out").exit_code == 0
    assert json.loads((tmp_path / "out/stream.json").read_text())["settings"]["seed"] == 1
    assert "log.csv is not a folder" in run("stream", log, "--out", log / "out").stderr


def test_a_bug_has_status_2_and_a_traceback(log, monkeypatch):
    monkeypatch.setattr("trainmem.streams.analysis.stream", lambda *given, **options: 1 / 0)
    ran = run("stream", log)
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert "ZeroDivisionError" in ran.stderr and "a bug in trainmem" in ran.stderr
