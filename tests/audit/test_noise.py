"""Scripts that do not repeat: what was restored, where state was lost, and whether it matters."""

import re

import pytest
from audit.launchers import SCRIPTS, causes
from devices.test_placement import needs_simulation

NOISES = ("float32", "bf16", "stochastic", "unseeded")


def line_of(text):
    lines = (SCRIPTS / "rounding.py").read_text().splitlines()
    return f"rounding.py:{1 + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("noise", NOISES)
def test_a_complete_checkpoint_gets_no_culprit(audit, noise):
    result = audit("rounding.py", noise, allow="noise")
    assert (result.verdict, result.restored, result.culprits) == ("nondeterministic", "yes", [])
    assert str(result).startswith("Was everything restored? Yes") and result.exit_status == 0


@pytest.mark.slow
def test_false_alarms(audit):
    answers = [
        audit("rounding.py", f"{noise}+{salt}").restored
        for noise in ("float32", "bf16", "bf16+again", "stochastic")
        for salt in range(10)
    ]
    assert answers.count("no") <= 1 and answers.count("yes") >= 36


@pytest.mark.parametrize(
    ("fault", "carrier", "stage", "loaded_by", "advice"),
    [
        ("bf16+half", "optimizer", "saved wrong", "optimizer.load_state_dict", "its own dtype"),
        (
            "float32+buffers",
            "buffers",
            "not saved",
            "model.load_state_dict",
            "not its parameters alone",
        ),
        ("bf16+cursor", "data", "not loaded", "torch.load", "Set it from the checkpoint"),
        ("unseeded+draws", "rng", "not loaded", "set_rng_state", "The resume draws from it"),
        ("stochastic+unloaded", "optimizer", "not loaded", "torch.load", "Call its load_state"),
    ],
)
def test_a_fault_is_proved_and_placed_under_noise(audit, fault, carrier, stage, loaded_by, advice):
    result = audit("rounding.py", fault, allow="noise")
    (culprit,) = result.culprits
    assert (result.restored, result.exit_status) == ("no", 1)
    assert (culprit.carrier, culprit.confirmed, culprit.stage) == (carrier, True, stage)
    assert culprit.saved_at.endswith(line_of("torch.save")) and advice in culprit.fix
    assert culprit.loaded_at.endswith(line_of(loaded_by))


def test_a_loss_that_a_noisy_step_hides_is_never_called_restored(audit):
    result = audit("rounding.py", "stochastic+half", allow="noise,optimizer")
    assert result.restored != "yes" and [each.carrier for each in result.culprits] == ["optimizer"]
    assert result.passed == (result.restored == "no")


@pytest.mark.parametrize(
    ("fault", "expected"), [("noisy", {}), ("noisy+head", {"memory.head": "data"})]
)
def test_a_generator_that_moves_only_the_last_bits_is_noise(audit, fault, expected):
    result = audit("agent.py", fault)
    assert (result.restored, causes(result)) == ("no" if expected else "yes", expected)


def test_an_imposed_seed_makes_an_unseeded_script_repeat(audit):
    assert audit("rounding.py", "seeded outside", seed=1, deterministic=True).verdict == "exact"


def test_a_lost_position_repeats_data(audit):
    result = audit("rounding.py", "long+float32+cursor", impact=True, allow="data,noise")
    assert [(c.carrier, c.effect) for c in result.culprits] == [("data", "repeats data")]
    assert result.passed


@needs_simulation
def test_an_audit_holds_no_copy_of_the_model_on_the_device(audit, tmp_path):
    result = audit("on_device.py", "noisy+lost", debug=tmp_path / "debug")
    culprits = result.culprits  # the peak, which it logs, is one too
    assert [culprit.path for culprit in culprits if culprit.confirmed] == ["optimizer.state"]
    model = 8 * 257 * 256 * 4  # bytes; training holds weights, gradients and momentum
    output = "".join(file.read_text() for file in tmp_path.glob("debug/run-*/output.txt"))
    peaks = [int(peak) / model for peak in re.findall(r"peak (\d+)", output)]
    assert len(peaks) > 20 and 3 <= max(peaks) < 3.25
