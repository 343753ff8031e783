"""What a script does between its updates is replayed, and is no reason to refuse."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn

import trainmem as tm
from trainmem.measure.tapes.recording.between import RESET


def clear(optimizer, model, tally):
    optimizer.state.clear()


def rebind(optimizer, model, tally):
    optimizer.state = defaultdict(dict)


def replace_a_moment(optimizer, model, tally):
    optimizer.state[model.bias]["exp_avg_sq"] = torch.ones_like(model.bias)


def make_anew(optimizer, model, tally):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def revive(optimizer, model, tally):
    with torch.no_grad():
        model.bias[tally < tally.mean()] = 0
    tally.zero_()


def train(model, between):
    optimizer, tally = torch.optim.Adam(model.parameters(), lr=0.1), torch.zeros(3)
    for update, x in enumerate(torch.randn(40, 8, 4, generator=torch.manual_seed(0)), 1):
        optimizer.zero_grad()
        outputs = model(x)
        tally += outputs.detach().sum(0)
        (outputs - x[:, :3]).square().mean().backward()
        optimizer.step()
        if update % 5 == 0:
            optimizer = between(optimizer, model, tally) or optimizer


@pytest.mark.parametrize("between", [clear, rebind, replace_a_moment, make_anew, revive])
def test_it_is_replayed_bit_for_bit_and_has_its_line(between):
    with tm.capture(at=3, updates=10) as run:
        train(nn.Linear(4, 3), between)
    assert run.faithful == "yes" and "bit for bit" in run.reason
    calls = [call for tape in run.learner.replay.tapes for call in (*tape.calls, *tape.tail)]
    lines = {call.line.split(":")[-1] for call in calls if call.name == RESET}
    assert lines == (set() if between is revive else {str(between.__code__.co_firstlineno + 1)})


def test_a_tally_is_branched_with_the_state():
    with tm.capture(at=3, updates=10) as run:
        train(nn.Linear(4, 3), revive)
    (tally,) = run.learner.extras["tallies"].values()
    before = copy.deepcopy(tally)
    tm.spike(run.learner, run.updates, run.probe)
    assert before.any() and torch.equal(*run.learner.extras["tallies"].values(), before)


def test_the_tapes_of_a_tally_do_not_depend_on_where_the_recording_ends():
    def calls(updates):
        with tm.capture(at=3, updates=updates) as run:
            train(nn.Linear(4, 3), revive)
        return [[call.name for call in tape.calls + tape.tail] for tape in run.learner.replay.tapes]

    short = calls(2)[:-1]
    assert short == calls(12)[: len(short)]


def test_two_optimizers_that_take_turns_are_not_taken_for_one():
    model = nn.Linear(4, 3)
    optimizers = [torch.optim.Adam(model.parameters())]
    with pytest.warns(match="taken over"), tm.capture(at=3, updates=10) as run:
        for update, x in enumerate(torch.randn(40, 8, 4)):
            if update == 6:
                optimizers.append(torch.optim.Adam(model.parameters()))
            model.zero_grad()
            model(x).square().mean().backward()
            optimizers[update % len(optimizers)].step()
    assert run.faithful == "no"
