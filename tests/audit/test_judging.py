"""Judging and wording, from stored events."""

import pytest
from audit.stored import stored


@pytest.mark.parametrize(
    ("name", "allow", "status"),
    [
        ("exact", "", 0),
        ("optimizer", "", 1),
        ("optimizer", "optimizer", 1),
        ("optimizer", "optimizer,schedule", 0),
        ("prefetch", "rng", 1),
        ("prefetch", "rng,data", 0),
        ("noisy", "", 3),
        ("noisy", "noise", 0),
        ("noisy generator", "noise", 3),
        ("noisy generator", "rng", 3),
        ("noisy generator", "noise,rng", 0),
        ("two runs", "optimizer", 1),
        ("latent", "", 1),
        ("latent", "noise,rng,data", 1),
        ("latent", "schedule", 0),
        ("unknown", "noise,weights,other", 1),
    ],
)
def test_the_gate(name, allow, status):
    result = stored(name, allow=allow)
    assert (result.exit_status, result.to_dict()["passed"]) == (status, not status)
    if allow:
        assert f"with --allow {allow}? {'No' if status else 'Yes'}." in str(result)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("exact", "Yes.\n"),
        ("noisy", "Yes.\n"),
        ("optimizer", "No. Not restored: the optimizer's state and the schedule."),
        ("latent", "No. Not restored: the schedule."),
        ("unknown", "Cannot tell."),
    ],
)
def test_the_answer_comes_first(name, start):
    assert str(stored(name)).startswith(f"Was everything restored? {start}")


def test_an_exact_run_that_has_lost_something_is_not_called_a_yes():
    result = stored("latent")
    assert result.verdict == "exact" and "Yes" not in str(result)


def test_skipped_updates_are_counted():
    result = stored("exact")
    assert (result.saved_after, result.compared) == (10, 8)
    assert f"A scaler skipped {result.skipped} of them" in " ".join(str(result).split())


def test_after_and_steps():
    result = stored("optimizer")
    assert (result.saved_after, result.compared, result.first_step) == (10, 3, 11)
    assert result.damage.curve[-1]["update"] == 13


def test_no_repair_lists_suspects_from_two_runs():
    result = stored("two runs")
    assert (result.runs, result.restored) == (2, "no")
    assert [(c.carrier, c.confirmed) for c in result.culprits] == [("optimizer", False)]


def test_effects_with_the_harmful_first():
    result = stored("effects", allow="rng,data,noise")
    effects = [(culprit.carrier, culprit.effect) for culprit in result.culprits]
    assert (effects, result.passed) == ([("optimizer", "harmful"), ("rng", "harmless")], False)


def test_the_page_keeps_text_as_text(tmp_path):
    result = stored("prefetch", "python train.py {dir} '<script>'")
    page = result.report(tmp_path / "report.html").read_text()
    assert "<script>" not in page
    for text in ("&lt;script&gt;", "X, Y", "The proof", "image/svg", "Did not pass"):
        assert text in page
    labels = [line.get_label() for line in result.plot().axes[0].lines[:2]]
    assert labels == ["uninterrupted", "resumed"]
