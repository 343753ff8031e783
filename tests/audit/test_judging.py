"""The gate and the wording: on plain data, and then what needs the figures of real runs."""

from dataclasses import replace

import pytest
from audit.plain import culprit, result, suspect

from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.state.decision import Evidence

YES = Evidence("yes")
NOISY = {"verdict": "nondeterministic", "first_step": 1, "differs": ("weights",)}
DIVERGED = {"verdict": "diverged", "first_step": 11, "lost_at": 11, "differs": ("weights",)}


def lost(*carriers, **fields):
    return Evidence("no", culprits=[culprit(carrier, **fields) for carrier in carriers])


RESULTS = {
    "unchecked": result(),
    "exact": result(YES),
    "optimizer": result(lost("optimizer", "schedule"), **DIVERGED),
    "unexplained": result(lost(), **DIVERGED),
    "noisy": result(YES, **NOISY),
    "noisy generator": result(lost("rng"), lost_at=11, **NOISY),
    "two runs": result(lost("optimizer", confirmed=False), **DIVERGED),
    "latent": result(YES, lost("schedule", latent=True)),
    "unknown": result(YES, Evidence("unknown", "No weight moves.")),
    "open": result(YES, Evidence("unknown", "It is read.", [culprit("other", latent=True)])),
}


@pytest.mark.parametrize(
    ("name", "allow", "status"),
    [
        ("unchecked", "", 1),
        ("exact", "", 0),
        ("optimizer", "", 1),
        ("optimizer", "optimizer", 1),
        ("optimizer", "optimizer,schedule", 0),
        ("unexplained", "optimizer,other", 1),
        ("noisy", "", 3),
        ("noisy", "noise", 0),
        ("noisy generator", "noise", 1),
        ("noisy generator", "rng", 1),
        ("noisy generator", "noise,rng", 0),
        ("two runs", "optimizer", 1),
        ("latent", "", 1),
        ("latent", "noise,rng,data", 1),
        ("latent", "schedule", 0),
        ("unknown", "noise,weights,other,it", 1),
        ("optimizer", "it", 0),
        ("two runs", "it", 1),
        ("open", "other", 1),
        ("open", "it", 0),
    ],
)
def test_the_gate(name, allow, status):
    audit = replace(RESULTS[name], allow=tuple(filter(None, allow.split(","))))
    assert (audit.exit_status, audit.to_dict()["passed"]) == (status, not status)
    if allow:
        assert f"with --allow {allow}? {'No' if status else 'Yes'}." in str(audit)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("unchecked", "Cannot tell."),
        ("exact", "Yes.\n"),
        ("noisy", "Yes.\n"),
        ("optimizer", "No. Not restored: the optimizer's state and the schedule."),
        ("latent", "No. Not restored: the schedule."),
        ("unknown", "Cannot tell."),
    ],
)
def test_the_answer_comes_first(name, start):
    assert str(RESULTS[name]).startswith(f"Was everything restored? {start}")


def test_an_exact_run_that_has_lost_something_is_not_called_a_yes():
    assert "Yes" not in str(RESULTS["latent"])


def test_the_json_has_the_decision_and_not_the_evidence():
    data = RESULTS["latent"].to_dict()
    assert (data["restored"], data["reason"], "evidence" in data) == ("no", "", False)
    assert [culprit["carrier"] for culprit in data["culprits"]] == ["schedule"]


@pytest.mark.parametrize(("saved", "advice"), [("True", "Unfreeze them"), ("False", "Freeze them")])
def test_the_advice_on_frozen_parameters_says_which_way(saved, advice):
    differing = replace(suspect("wiring", link="requires_grad"), reference=saved)
    assert advice in culprit_of(differing, Circumstances()).fix


def test_skipped_updates_are_counted(audit):
    exact = audit("stepwise.py", "scaler-is-kept", steps=8)
    assert (exact.saved_after, exact.compared) == (10, 8)
    assert f"A scaler skipped {exact.skipped} of them" in " ".join(str(exact).split())


def test_after_and_steps_and_a_page_that_keeps_text_as_text(audit, tmp_path):
    diverged = audit("trainer_class.py", "opt+<script>", after=6, steps=3)
    assert (diverged.saved_after, diverged.compared, diverged.first_step) == (10, 3, 11)
    assert diverged.damage.curve[-1]["update"] == 13
    page = diverged.report(tmp_path / "report.html").read_text()
    assert "<script>" not in page and page.count('class="marked"') == 2  # the save and the load
    for text in ("&lt;script&gt;", "trainer.opt.state", "The proof", "image/svg", "Did not pass"):
        assert text in page
    labels = [line.get_label() for line in diverged.plot().axes[0].lines[:2]]
    assert labels == ["uninterrupted", "resumed"]


def test_no_repair_lists_suspects_from_two_runs(audit):
    unproved = audit("rounding.py", "half", steps=3, repair=False)
    assert (unproved.runs, unproved.restored) == (2, "no")
    assert [(c.carrier, c.confirmed) for c in unproved.culprits] == [("optimizer", False)]


def test_effects_with_the_harmful_first(audit):
    priced = audit("rounding.py", "long+draws+zeroed", impact=True, allow="rng,data,noise")
    effects = [(culprit.carrier, culprit.effect) for culprit in priced.culprits]
    assert (effects, priced.passed) == ([("optimizer", "harmful"), ("rng", "harmless")], False)
