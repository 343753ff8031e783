import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import trainmem as tm

FIXTURES = Path(__file__).parent / "fixtures"


def train(folder, *, steps=8, seed=0, momentum=0.9, swap_at=None, after_step=lambda step: None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    recorder = tm.Recorder(folder, model, optimizer) if folder else None
    for step in range(1, steps + 1):
        x = torch.randn(6, 3)
        x = x.flip(0) if step == swap_at else x
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        if recorder:
            recorder.log(step, x, loss=loss, label="ab"[step % 2])
        after_step(step)
    return [p.tolist() for p in model.parameters()], torch.rand(1).item()


def test_recording_does_not_change_the_run(tmp_path):
    assert train(tmp_path / "a") == train(None) == train(tmp_path / "b")
    assert tm.diff(tmp_path / "a", tmp_path / "b").equal


def test_first_step_carrier_and_settings(tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "order", swap_at=5)
    train(tmp_path / "momentum", momentum=0.5)
    train(tmp_path / "seed", seed=1)
    results = [tm.diff(tmp_path / "a", tmp_path / name) for name in ("order", "momentum", "seed")]
    assert [(r.first_step, r.carrier) for r in results] == [
        (5, "data"),
        (1, "schedule"),
        (1, "data"),
    ]
    assert [[s["setting"] for s in r.settings] for r in results] == [
        [],
        ["optimizer.param_groups[0].momentum"],
        ["seed"],
    ]


def test_readable_after_a_kill_and_a_torn_line(tmp_path):
    train(tmp_path / "whole")
    if not (pid := os.fork()):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            train(
                tmp_path / "cut",
                after_step=lambda s: s == 5 and os.kill(os.getpid(), signal.SIGKILL),
            )
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert "5 steps (1 to 5)" in tm.diff(tmp_path / "whole", tmp_path / "cut").finding.answer
    steps = tmp_path / "cut/steps.jsonl"
    steps.write_bytes(torn := steps.read_bytes()[:-30])
    train(tmp_path / "cut")
    result = tm.diff(tmp_path / "whole", tmp_path / "cut")
    assert steps.read_bytes().startswith(torn)
    assert "8 steps" in result.finding.answer
    assert "cut short" in result.notes[0]


def test_stream_reads_a_logged_label(tmp_path):
    train(tmp_path, steps=60)
    result = tm.stream(tmp_path / "steps.jsonl", column="label").to_dict()
    assert result["states"] == ["a", "b"]
    assert [list(row) for row in result["transition_matrix"]] == [[0, 1], [1, 0]]


def test_format_1_foreign_and_newer_records(tmp_path):
    result = tm.diff(FIXTURES / "record-1a", FIXTURES / "record-1b")
    assert (result.first_step, result.carrier) == (2, "data")
    for text, message in (
        (json.dumps({"format": 3}), "upgrade"),
        ("hello", "Line 1"),
        ("{1,}", "Line 1"),
    ):
        (tmp_path / "starts.jsonl").write_text(text)
        with pytest.raises(tm.InputError, match=message):
            tm.diff(FIXTURES / "record-1a", tmp_path)
        with pytest.raises(tm.InputError, match=message):
            train(tmp_path)
        assert (tmp_path / "starts.jsonl").read_text() == text


def test_bad_calls(tmp_path):
    model = nn.Linear(1, 1)
    with pytest.raises(tm.InputError, match="optimizer"):
        tm.Recorder(tmp_path, model)
    recorder = tm.Recorder(tmp_path, model, torch.optim.SGD(model.parameters()))
    recorder.log(1)
    for step, values, message in (
        (1, {}, "grows"),
        (2, {"lr": 1}, "own"),
        (2, {"y": torch.ones(2)}, "one number"),
    ):
        with pytest.raises(tm.InputError, match=message):
            recorder.log(step, **values)


@pytest.mark.parametrize(
    ("fault", "first_step", "carrier"),
    [
        ("none", None, None),
        ("optimizer", 14, "optimizer"),
        ("half-moments", 14, "optimizer"),
        ("scheduler", 14, "schedule"),
        ("scheduler-built-late", 14, "schedule"),
        ("rng", 14, "rng"),
        ("position", 14, "data"),
        ("batchnorm", 14, "buffers"),
        ("key-prefix", 14, "weights"),
        ("mid-accumulation", 14, None),
        ("assign", 14, "wiring"),
        ("average-count", 14, "average"),
        ("optimizer+rng", 14, "optimizer"),
    ],
)
def test_reference_faults(shared, tmp_path, monkeypatch, fault, first_step, carrier):
    script = runpy.run_path(str(shared / "cases/resume/train.py"))
    update, recorders = script["Average"].update, {}

    def update_and_log(average, model):
        """Stands for one line after the script's own last line of an update."""
        update(average, model)
        live = sys._getframe(1).f_locals
        recorders["now"].log(live["micro_step"] // 2, (live["inputs"], live["labels"]))

    def start_recording(batches):
        live = sys._getframe(1).f_locals
        if "now" not in recorders:
            parts = {name: live[name] for name in ("scheduler", "average")}
            recorders["now"] = tm.Recorder(
                tmp_path / "b", live["model"], live["optimizer"], **parts
            )
        return draw(batches)

    draw = script["Batches"].__next__
    script["Average"].update, script["Batches"].__next__ = update_and_log, start_recording
    for more in ([], ["--resume"]):
        monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--fault", fault, *more])
        recorders.clear()
        script["main"]()
        if not more:
            shutil.copytree(tmp_path / "b", tmp_path / "a")
    result = tm.diff(tmp_path / "a", tmp_path / "b")
    assert (result.first_step, result.carrier) == (first_step, carrier)


@pytest.mark.parametrize("cut", [1, 40, -9])
def test_only_the_torn_step_is_lost_whatever_its_text(tmp_path, cut):
    model = nn.Linear(1, 1)
    recorder = tm.Recorder(tmp_path, model, torch.optim.SGD(model.parameters()))
    recorder.log(1, text="}}}")
    steps = tmp_path / "steps.jsonl"
    steps.write_bytes(steps.read_bytes() + steps.read_bytes()[:cut])
    recorder.log(3, text="}}}")
    result = tm.diff(tmp_path, tmp_path)
    assert "2 steps (1 to 3)" in result.finding.answer and "1 line(s) cut" in result.notes[0]


def recorded(folder, change):
    for n in (0, 1):
        torch.manual_seed(0)
        model, loose = nn.Linear(2, 2), nn.Parameter(torch.zeros(1))
        learner = tm.Learner(model, torch.optim.SGD([*model.parameters(), loose]), accumulate=2)
        change(learner, n)
        tm.Recorder(folder / str(n), learner).log(1)
    return tm.diff(folder / "0", folder / "1")


@pytest.mark.parametrize(
    ("change", "carrier"),
    [
        (lambda run, n: run.inventory.loose_parameters[0].data.fill_(n), "weights"),
        (lambda run, n: setattr(run.model, "own", torch.Generator().manual_seed(n)), "rng"),
        (lambda run, n: setattr(run.model, "hidden", torch.full((2,), n)), "other"),
        (lambda run, n: setattr(run.model, "calls", n), "other"),
        (lambda run, n: run.model.train(bool(n)), "other"),
        (lambda run, n: setattr(run.accumulation, "pending", n), "gradients"),
        (lambda run, n: run.optimizers[0].param_groups[0].update(initial_lr=n), "schedule"),
    ],
)
def test_a_record_sees_what_a_save_sees(tmp_path, change, carrier):
    assert recorded(tmp_path, change).carrier == carrier


def test_a_timer_in_a_module_is_noted_but_is_no_divergence(tmp_path):
    result = recorded(tmp_path, lambda run, n: setattr(run.model, "began", n + 0.5))
    assert result.equal and "attributes of model" in result.notes[0]
    with pytest.raises(tm.InputError, match="no tolerance"):
        tm.diff(tmp_path / "0", tmp_path / "1", tolerance=0.1)


@pytest.mark.parametrize(
    ("change", "owner"),
    [
        (lambda model, n: setattr(model, "bias", nn.Parameter(torch.full((2,), n))), "weights"),
        (lambda model, n: model.register_buffer("late", torch.tensor(n)), "buffers"),
        (lambda model, n: setattr(model, "own", torch.Generator().manual_seed(int(n))), "rng"),
    ],
)
def test_an_object_that_arrives_between_two_steps_is_seen(tmp_path, change, owner):
    for n in (0.0, 1.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2))
        recorder = tm.Recorder(tmp_path / str(n), model, torch.optim.SGD(model.parameters()))
        recorder.log(1)
        change(model[0], n)
        recorder.log(2)
    result = tm.diff(tmp_path / "0.0", tmp_path / "1.0")
    assert result.first_step == 2 and owner in [each.carrier for each in result.differences]
