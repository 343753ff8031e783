"""One job by epochs: the rows that a loss repeats, the budget, warm-ups and later saves."""

import re

import pytest
from audit.launchers import causes


def test_a_generator_that_replays_the_first_epoch_is_lost_data(audit):
    result = audit("by_epochs.py", "rng", allow="rng")
    assert (result.rows.shift, result.rows.repeated, result.passed) == (-4, 4, False)
    assert "It repeats 4 batches" in str(result) and "also take data in --allow" in str(result)


def test_other_dropout_masks_are_only_rng(audit):
    result = audit("by_epochs.py", "own shuffler+rng", allow="rng,dta")
    assert (result.restored, result.rows.rows, result.passed) == ("no", "same", True)
    assert "did you mean data?" in str(result)


@pytest.mark.parametrize(("budget", "confirmed"), [(2, False), (3, False), (6, True)])
def test_a_budget_is_kept_and_findings_come_as_they_are_known(audit, budget, confirmed):
    lines = []
    result = audit("by_epochs.py", "optimizer", budget=budget, announce=lines.append)
    (culprit,) = result.culprits
    assert (result.restored, culprit.carrier, culprit.confirmed) == ("no", "optimizer", confirmed)
    assert result.runs <= int(re.search(r"at most (\d+) runs", "".join(lines))[1]) == budget
    assert ("Raise --budget" in str(result)) == result.budget_ended == (not confirmed)
    assert "differs from update 5" in lines[lines.index("run 2: resuming") + 1]
    assert any("confirmed by repair" in line for line in lines) == confirmed


@pytest.mark.parametrize("further", ["thorough", "crash"])
def test_a_test_that_the_budget_cuts_off_does_not_pass(audit, further):
    result = audit("by_epochs.py", "none", budget=3, **{further: True})
    assert (result.runs, result.passed) == (3, False) and "raise --budget" in str(result)


@pytest.mark.parametrize(
    ("words", "lost"),
    [
        ("warm before+steps", {}),
        ("warm after", {}),
        pytest.param(
            "warm before+warm after+optimizer",
            {"optimizer.state": "optimizer"},
            marks=pytest.mark.slow,
        ),
        pytest.param("warm after+keeps gradients", None, marks=pytest.mark.slow),
    ],
)
def test_a_warm_up_pass_is_no_training(audit, words, lost):
    result = audit("by_epochs.py", words)
    if lost is None:
        assert result.restored == "no"
    else:
        assert (result.passed, causes(result)) == (not lost, lost), result


@pytest.mark.parametrize(("words", "restored"), [("wrapper", "yes"), ("wrapper+teaches", "no")])
def test_a_left_over_model_counts_only_if_it_is_used(audit, words, restored):
    assert audit("by_epochs.py", words, steps=2).restored == restored


def test_gradients_that_miss_the_optimizer_are_no_warm_up(audit):
    assert set(causes(audit("by_epochs.py", "accumulates+assigned")).values()) == {"wiring"}


def test_a_save_after_a_change_of_what_trains_is_audited_too(audit):
    result = audit("by_epochs.py", "freezes")
    assert (result.saved_after, set(causes(result).values())) == (8, {"wiring"})
