"""What `--allow` takes, and what it accepts."""

import pytest

from trainmem.errors import InputError
from trainmem.state.allowing import allows_loss, allows_path, likely_typos, parse_allowed


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("", ()),
        ("RNG data, noise,rng,", ("rng", "data", "noise")),
        (["rng", "Ema.updates,seen[1, 2]"], ("rng", "Ema.updates", "seen[1, 2]")),
        ("the model's inputs,random.getstate()", ("the model's inputs", "random.getstate()")),
    ],
)
def test_carriers_and_paths_are_parsed(what, words):
    assert parse_allowed(what) == words


@pytest.mark.parametrize("what", ["rng;data", "ema.*", "state['best'", "--strict", "ema."])
def test_what_can_be_no_path_is_refused(what):
    with pytest.raises(InputError, match="Cannot allow"):
        parse_allowed(what)


def test_a_path_covers_its_parts_and_no_namesake():
    paths = ["ema", "ema.updates", "ema[0]", "ema_model", "trainer.ema"]
    assert [path for path in paths if allows_path(["ema"], path)] == paths[:3]


def test_a_loss_of_two_carriers_takes_both_or_its_path():
    assert not allows_loss(["rng"], ["rng", "data"], "rng")
    assert allows_loss(["rng", "data"], ["rng", "data"], "rng")
    assert allows_loss(["shuffler"], ["rng", "data"], "shuffler")


def test_a_near_miss_is_pointed_out():
    hints = likely_typos(
        ["noize", "ema.update", "wait", "long_since_mended"], ["ema.updates", "wait"]
    )
    assert [hint.split()[-1] for hint in hints] == ["noise?", "ema.updates?"]
