"""How the watch settles a mismatch, on plain data."""

import pytest

from trainmem.observe.places import Reach
from trainmem.state.carriers import Key
from trainmem.state.fingerprint import Entry, compare
from trainmem.watching.judging import Resume, findings_of
from trainmem.watching.moments import LoaderPlace, Moment

GENERATOR = Key("rng", "noise")
VARIABLE = Key("other", "seen")
BUFFER = Key("buffers", "model", "mean")
TIMER = Key("optimizer", "optimizer", slot="timer")
AT_THE_SAVE = {"is_same_update": False, "loss": None}


def answer(
    key, role, before="a", now="b", *, moved=True, sink=None, fresh=None, loaders=(), **known
):
    def moment(value, loader):
        number = value if isinstance(value, int) else None
        entries = {key: Entry(key, role, "per rank", moved, str(value), number)}
        return Moment(entries, loader=loader, fresh={key.path: str(fresh)}, batch={"x": "same"})

    earlier, later = map(moment, (before, now), loaders or (None, None))
    if not known.get("is_same_update", True):
        earlier.batch = {}
    reaches = {key[:2]: Reach(sink, None)} if sink else {}
    known = {"is_same_update": True, "loss": "same", "step": 100, "reaches": reaches} | known
    resume = Resume(earlier, later, mismatches=compare(earlier.entries, later.entries), **known)
    evidence, doubts = findings_of(resume)
    answers = {check.restored for check in evidence} | {"unknown" for _ in doubts}
    return min(answers, default="yes")


@pytest.mark.parametrize(
    ("key", "role", "known", "expected"),
    [
        (VARIABLE, "plain", {}, "yes"),  # a meter
        (VARIABLE, "plain", {"sink": "training"}, "unknown"),
        (VARIABLE, "plain", {"sink": "training", "loss": "rounding"}, "unknown"),
        (VARIABLE, "plain", {"sink": "training", "loss": "differs"}, "no"),
        (VARIABLE, "plain", {"sink": "save"}, "no"),  # a best score
        (VARIABLE, "plain", {"sink": "length", "moved": False}, "yes"),  # more epochs
        (VARIABLE, "plain", {"sink": "schedule", "moved": False}, "no"),
        (VARIABLE, "plain", {"sink": "training", "before": 100, "now": 101, **AT_THE_SAVE}, "yes"),
        (
            VARIABLE,
            "plain",
            {"sink": "training", "before": 100, "now": 999, **AT_THE_SAVE},
            "unknown",
        ),
        (VARIABLE, "position", {"before": 100, "now": 1, "fresh": 1, **AT_THE_SAVE}, "no"),
        (GENERATOR, "generator", {}, "yes"),  # only an evaluation draws from it
        (GENERATOR, "generator", {"sink": "training"}, "no"),
        (GENERATOR, "generator", {"moved": False}, "yes"),
        (GENERATOR, "generator", AT_THE_SAVE, "unknown"),
        (GENERATOR, "generator", {"fresh": "b", **AT_THE_SAVE}, "no"),
        (GENERATOR, "generator", {"fresh": "b", "came_back": [GENERATOR], **AT_THE_SAVE}, "yes"),
        (BUFFER, "state", {"came_back": [BUFFER]}, "yes"),  # the pass has rounded otherwise
        (BUFFER, "state", {"loaded_otherwise": [BUFFER]}, "no"),
        (BUFFER, "state", {}, "unknown"),
        (BUFFER, "state", {"before": 101, "now": 1}, "no"),
        (TIMER, "plain", {}, "yes"),
        (TIMER, "plain", {"sink": "training"}, "no"),
    ],
)
def test_one_mismatch(key, role, known, expected):
    assert answer(key, role, **known) == expected


@pytest.mark.parametrize(
    ("at_the_save", "now", "expected"),
    [
        (LoaderPlace(20, 0, True), LoaderPlace(1, 19, True), "yes"),  # the next epoch
        (LoaderPlace(10, 10, True), LoaderPlace(1, 19, True), "no"),
        (LoaderPlace(10, None, True), LoaderPlace(1, None, True), "unknown"),
        (LoaderPlace(10, 10, True, True), LoaderPlace(11, 9, True, True), "yes"),
        (LoaderPlace(10, 10, True), LoaderPlace(11, 9, True), "unknown"),  # shuffled anew
        (LoaderPlace(10, 10, True), LoaderPlace(1, 9, True), "unknown"),  # of the rest alone
    ],
)
def test_a_loaders_place_after_a_save_and_an_exit(at_the_save, now, expected):
    assert answer(VARIABLE, "plain", now="a", loaders=(at_the_save, now), **AT_THE_SAVE) == expected
