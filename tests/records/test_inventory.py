"""Whatever a branch restores, a saved state and a record hold."""

import enum
import json
import shutil
from pathlib import Path

import pytest
import torch
from records.stored_run import build, build_with_helpers, train_with_helpers

import trainmem as tm
from trainmem.learner.engine import SKIPPED
from trainmem.learner.loop import LoopEngine
from trainmem.state.checkpoints.state_file import read_state

FIXTURES = Path(__file__).parent / "fixtures"
OLD_STATE = FIXTURES / "state-2-no-helpers.safetensors"


def with_kron():
    model = build().model
    return tm.Learner(model, pytest.importorskip("timm.optim.kron").Kron(model.parameters()))


@pytest.mark.parametrize("make", [build, build_with_helpers, with_kron])
def test_a_saved_state_and_a_record_hold_what_a_branch_restores(tmp_path, make):
    learner = make()
    branched = set(LoopEngine(learner, []).base) - {SKIPPED}
    assert branched <= set(read_state(tm.save_state(tmp_path / "state", learner)))
    tm.Recorder(tmp_path, learner).log(1)
    logged = json.loads((tmp_path / "steps.jsonl").read_text())["state"]
    for key in branched:
        suffix = ".attributes" if key.slot == "attributes" else ""
        assert f"{key.carrier}:{key.owner}{suffix}" in logged


def test_a_resume_restores_the_helpers(tmp_path):
    whole = train_with_helpers(build_with_helpers(), tmp_path / "whole", range(1, 5))
    first = train_with_helpers(build_with_helpers(), tmp_path / "resumed", (1, 2))
    second = build_with_helpers()
    tm.restore_state(tm.save_state(tmp_path / "state", first), second)
    train_with_helpers(second, tmp_path / "resumed", (3, 4))
    assert torch.equal(second.model.weight, whole.model.weight)
    result = tm.diff(tmp_path / "whole", tmp_path / "resumed")
    assert result.equal and not result.notes


def test_a_helper_that_differs_is_named(tmp_path):
    for name, draws in (("a", 0), ("b", 1)):
        torch.manual_seed(0)
        learner = build_with_helpers()
        recorder = tm.Recorder(tmp_path / name, learner)
        recorder.log(1)
        learner.data.rng = type(learner.data.rng)(draws)
        recorder.log(2)
        tm.save_state(tmp_path / f"{name}.state", learner)
    for pair in (("a", "b"), ("a.state", "b.state")):
        result = tm.diff(*(tmp_path / name for name in pair))
        assert [difference.path for difference in result.differences] == ["data.rng"]


def test_a_file_without_helpers_leaves_them_alone(tmp_path):
    learner = train_with_helpers(build_with_helpers(), tmp_path, (1, 2, 3))
    before = learner.data.rng.getstate()
    tm.restore_state(OLD_STATE, learner)
    assert learner.data.rng.getstate() == before and learner.optimizers[0].tally.draws == 3


def test_what_was_stored_without_helpers_compares_equal(tmp_path):
    learner = train_with_helpers(build_with_helpers(), tmp_path / "start", (1, 2))
    tm.restore_state(OLD_STATE, learner)
    states = tm.diff(OLD_STATE, tm.save_state(tmp_path / "state", learner))
    assert states.equal and "optimizer.rng" in states.notes[0]
    shutil.copytree(FIXTURES / "record-2-no-helpers", tmp_path / "resumed")
    train_with_helpers(learner, tmp_path / "resumed", (3, 4))
    train_with_helpers(build_with_helpers(), tmp_path / "whole", range(1, 5))
    records = tm.diff(tmp_path / "whole", tmp_path / "resumed")
    assert records.equal and "4 steps" in records.finding.answer


def test_a_helpers_value_that_needs_pickle_does_not_stop_the_save(tmp_path):
    learner = build_with_helpers()
    learner.optimizers[0].tally.mode = mode = enum.IntEnum("Mode", "fast").fast
    with pytest.warns(tm.TrainmemWarning, match="optimizer.tally.mode is not saved"):
        file = tm.save_state(tmp_path / "state", learner)
    tm.restore_state(file, learner)
    assert learner.optimizers[0].tally.mode is mode


def test_the_process_behind_a_frameworks_wrapper_is_no_helper():
    accelerate = pytest.importorskip("accelerate")
    model = build().model
    optimizer = accelerate.Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters()))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert not tm.Learner(model, optimizer).inventory.helpers
