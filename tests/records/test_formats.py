"""What earlier versions stored still opens. The fixtures of format 1 are from version 0.1.0."""

import shutil
from pathlib import Path

import pytest
import torch
from records.stored_run import build, train

import trainmem as tm

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.parametrize("version", [1, 2])


def resumed(folder, version):
    shutil.copytree(FIXTURES / f"record-{version}-full", folder)
    learner = build()
    assert tm.restore_state(FIXTURES / f"state-{version}-full.safetensors", learner) == {"step": 2}
    return learner


def test_a_stored_state_and_its_record_continue_like_an_unbroken_run(tmp_path, version):
    whole = train(build(), tmp_path / "whole", range(1, 5))
    learner = train(resumed(tmp_path / "resumed", version), tmp_path / "resumed", (3, 4))
    assert learner.extras["sampler"].at == 4 and torch.equal(
        learner.model.weight, whole.model.weight
    )
    result = tm.diff(tmp_path / "whole", tmp_path / "resumed")
    assert result.equal and "4 steps" in result.finding.answer and not result.notes


@pytest.mark.parametrize(
    ("fault", "carrier"),
    [
        (lambda learner: learner.extras["sampler"].load_state_dict({"at": 7}), "data"),
        (lambda learner: learner.extras["noise"].gauss(0, 1), "rng"),
        (lambda learner: learner.model.seen.fill_(7), "buffers"),
    ],
)
def test_a_stored_record_shows_a_real_difference(tmp_path, version, fault, carrier):
    fault(learner := build())
    train(learner, tmp_path, (1, 2))
    result = tm.diff(FIXTURES / f"record-{version}-full", tmp_path)
    assert result.first_step == 1 and carrier in [each.carrier for each in result.differences]


def test_a_loss_at_the_resume_of_a_stored_record_is_named(tmp_path, version):
    train(build(), tmp_path / "whole", range(1, 5))
    learner = resumed(tmp_path / "resumed", version)
    learner.optimizers[0].state.clear()
    train(learner, tmp_path / "resumed", (3, 4))
    assert "did not restore the optimizer" in str(tm.diff(tmp_path / "whole", tmp_path / "resumed"))


@pytest.mark.filterwarnings("ignore:The checkpoint holds a scheduler")
def test_from_checkpoint_reads_a_stored_state(version):
    model, file = build().model, FIXTURES / f"state-{version}-full.safetensors"
    groups = torch.optim.SGD(model.parameters()) if version == 1 else torch.optim.SGD
    optimizer = tm.Learner.from_checkpoint(file, model, groups).optimizers[0]
    assert optimizer.state[model.weight]["momentum_buffer"][0, 0] == 2.5
    assert (optimizer.param_groups[0]["lr"], model.seen) == (0.25, 2)


def test_stored_states_of_any_format_compare_equal_in_the_runs_own_values(version):
    files = (FIXTURES / f"state-{each}-full.safetensors" for each in (version, 2))
    assert {each.path for each in tm.diff(*files).differences} <= {"torch", "numpy", "random"}
