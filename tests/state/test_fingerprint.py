"""The comparison and the decision, on plain data."""

from itertools import permutations

import pytest

from trainmem.state.carriers import Key
from trainmem.state.decision import Evidence, decide
from trainmem.state.fingerprint import Entry, compare

ANCHOR = Key("wiring", "it", slot="params")  # so that the object itself is always there


def fingerprint(values, role="state", moved=True):
    return {key: Entry(key, role, "replicated", moved, value) for key, value in values.items()}


@pytest.mark.parametrize(
    ("carrier", "role", "moved", "now", "standing"),
    [
        ("weights", "state", True, "other", "lost"),
        ("weights", "state", False, "other", "open"),
        ("buffers", "state", True, "other", "lost"),
        ("buffers", "cache", True, "other", "harmless"),
        ("optimizer", "state", True, None, "lost"),
        ("optimizer", "state", False, "other", "lost"),
        ("scaler", "state", False, "other", "lost"),
        ("wiring", "state", False, "other", "lost"),
        ("schedule", "state", True, "other", "open"),
        ("rng", "generator", True, "other", "lost"),
        ("rng", "generator", False, "other", "open"),
        ("other", "position", True, "other", "open"),
        ("other", "plain", True, "other", "open"),
        ("other", "plain", False, "other", "open"),
    ],
)
def test_what_one_difference_means(carrier, role, moved, now, standing):
    key = Key(carrier, "it", "part")
    saved = fingerprint({ANCHOR: "a"}) | fingerprint({key: "saved"}, role, moved)
    present = fingerprint({ANCHOR: "a"}) | fingerprint({key: now} if now else {}, role)
    assert compare(saved, saved) == []
    (mismatch,) = compare(saved, present)
    assert (mismatch.carrier, mismatch.keys, mismatch.standing) == (carrier, [key], standing)
    assert (mismatch.changed, mismatch.missing) == (([key], []) if now else ([], [key]))


@pytest.mark.parametrize(("moved", "standing"), [(True, "open"), (False, "harmless")])
def test_an_object_that_the_resume_lacks_is_open_only_if_it_had_moved(moved, standing):
    (mismatch,) = compare(fingerprint({Key("weights", "teacher", "w"): "a"}, moved=moved), {})
    assert mismatch.is_absent and mismatch.standing == standing


def test_a_new_tie_is_lost_a_new_slot_is_open_and_a_new_object_is_no_difference():
    new = [Key("wiring", "it", "w", "tied_to"), Key("optimizer", "it", "w", "exp_avg")]
    now = fingerprint(dict.fromkeys([ANCHOR, *new, Key("weights", "checkpoint")], "a"))
    mismatches = compare(fingerprint({ANCHOR: "a"}), now)
    assert [(m.added, m.standing) for m in mismatches] == [([new[0]], "lost"), ([new[1]], "open")]


def test_no_evidence_is_unknown():
    assert decide([]).restored == "unknown"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_worst_evidence_decides_in_any_order(count):
    checks = [Evidence("yes"), Evidence("unknown", "doubt", ["a"]), Evidence("no", "loss", ["b"])]
    worst = checks[count - 1]
    for order in permutations(checks[:count]):
        decision = decide(order)
        assert (decision.restored, decision.reason) == (worst.restored, worst.reason)
        assert sorted(decision.culprits) == ["a", "b"][: count - 1]
