"""A replay is the script's own step: as it is, and from a state that the script never had."""

import pytest
import torch
from tapes.steps import STYLES, started, values
from watching.jobs import apart

import trainmem as tm

AT, COUNT = 4, 6
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


def captured(name):
    holders, optimizer, step = started(name)
    with tm.capture(at=AT, updates=COUNT) as run:
        for update in range(1, 100):
            step(update)
    return holders, optimizer, run


def shrink(optimizer):
    with torch.no_grad():
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.mul_(0.8)


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


@pytest.mark.parametrize("name", STYLES)
def test_the_replay_follows_the_script_from_a_changed_state(name):
    holders, optimizer, step = started(name)
    for update in range(1, AT + 1):
        step(update)
    at_the_start = values(holders)
    shrink(optimizer)
    for update in range(AT + 1, AT + COUNT + 1):
        step(update)
    expected = values(holders)

    holders, optimizer, run = apart(captured, name)
    assert (run.faithful, len(run.updates)) == ("yes", COUNT), run.reason
    assert "bit for bit" in run.reason and same(values(holders), at_the_start)
    shrink(optimizer)
    for update in run.updates:
        run.learner.replay.step(None, update, own_rng=True)
    assert same(values(holders), expected)


@pytest.mark.parametrize("name", STYLES)
def test_every_style_can_be_measured(name):
    holders, _, run = apart(captured, name)
    before = values(holders)

    def histories(rng):
        return [[run.updates[index]] for index in rng.permutation(COUNT)[:3]]

    result = tm.backflow(run.learner, histories, run.probe[:2], repeats=2)
    assert not any(result.noise_floor.values()) and (result.frame["d2"] > 0).all()
    priced = tm.impact(run.learner, lambda rng: run.updates[:2], run.probe[:2], repeats=1)
    assert priced.frame["reference"].notna().all() and same(values(holders), before)
