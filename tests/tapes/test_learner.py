"""A capture against a Learner that was built by hand, and what it leaves behind."""

import copy

import numpy as np
import pytest
import torch
from tapes.steps import batch, descend, loss_of, network, parts
from torch import nn
from torch.nn import functional as F

import trainmem as tm

AT, COUNT = 5, 9


def objects():
    torch.manual_seed(0)
    model, optimizer = parts()
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)


def train(model, optimizer, schedule, updates):
    for update in range(1, updates + 1):
        loss_of(model, update).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.fixture(scope="module")
def twins():
    """Each is a Learner, its batches and its probe."""
    with tm.capture(at=AT, updates=COUNT) as run:
        train(*objects(), 100)
    train(*(live := objects()), AT)
    by_hand = tm.Learner(live[0], live[1], scheduler=live[2], clip=0.5)
    batches = [batch(update) for update in range(AT + 1, AT + COUNT + 9)]
    return (run.learner, run.updates, run.probe), (by_hand, batches[:COUNT], batches[COUNT:])


def histories(batches):
    return lambda rng: [[batches[i] for i in part] for part in rng.permutation(COUNT).reshape(3, 3)]


QUESTIONS = {
    tm.backflow: histories,
    tm.attribute: histories,
    tm.memory_curve: histories,
    tm.impact: lambda batches: lambda rng: [batches[i] for i in rng.permutation(COUNT)[:3]],
    tm.order_cost: lambda batches: batches,
}


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda question: question.__name__)
def test_a_capture_gives_the_figures_of_a_learner_built_by_hand(twins, question):
    replayed, by_hand = (
        question(learner, QUESTIONS[question](batches), probe, repeats=2, engine="loop").summary
        for learner, batches, probe in twins
    )
    assert replayed.select_dtypes(exclude="number").equals(by_hand.select_dtypes(exclude="number"))
    figures = (table.select_dtypes("number") for table in (replayed, by_hand))
    np.testing.assert_allclose(*figures, rtol=1e-4, atol=1e-7)


def test_the_block_leaves_the_objects_as_after_its_update(twins):
    (learner, *_), (by_hand, *_) = twins
    for pair in ((learner.model, by_hand.model), (learner.optimizers[0], by_hand.optimizers[0])):
        torch.testing.assert_close(*(each.state_dict() for each in pair), rtol=0, atol=0)
    assert learner.schedulers[0].last_epoch == AT and "step" not in set(
        vars(learner.optimizers[0])
    ) - set(vars(by_hand.optimizers[0]))
    assert not torch._C._len_torch_function_stack() and "__wrapped__" not in vars(
        nn.Module._call_impl
    )


def test_rates_and_steady_numbers_go_by_position():
    def step(model, optimizer, position, data):
        optimizer.param_groups[0]["lr"] = 0.1 / position
        descend(optimizer, loss_of(model, data) * (position / 7))

    model, optimizer = parts(network(norm=False), torch.optim.SGD)
    with tm.capture(at=1, updates=4) as run:
        for update in range(1, 100):
            step(model, optimizer, update, update)
    twin = parts(copy.deepcopy(model), torch.optim.SGD)
    for position, data in zip((2, 3, 4), (5, 2, 3), strict=True):
        step(*twin, position, data)
        run.learner.step(model, run.updates[data - 2])
    torch.testing.assert_close(model.state_dict(), twin[0].state_dict(), rtol=0, atol=0)
    with pytest.warns(tm.TrainmemWarning, match="rate is known for 12 updates"):
        for _ in range(10):
            run.learner.step(model, run.updates[0])


def test_a_tape_holds_the_data_alone():
    model, optimizer = parts()
    with tm.capture(at=1, updates=2) as run:
        for update in range(1, 100):
            descend(optimizer, loss_of(model, update))
            with torch.no_grad():
                loss_of(model.eval(), 1000)
            model.train()
    assert [torch.equal(*pair) for pair in zip(run.updates[1]["data"], batch(3), strict=True)] == [
        True
    ] * 2


def test_classes_on_the_second_axis_are_found():
    model, optimizer = parts(nn.Conv2d(2, 5, 1))
    with tm.capture(at=1, updates=2) as run:
        while True:
            descend(
                optimizer,
                F.cross_entropy(model(torch.randn(3, 2, 4, 7)), torch.randint(5, (3, 4, 7))),
            )
    assert run.learner.predict(model, run.probe[0])[0].shape == (3, 4, 7, 5)
    assert run.learner.outputs == "logits"


def test_a_short_script_gives_a_shorter_probe_or_a_clear_error():
    with tm.capture(at=2, updates=3) as run:
        train(*objects(), 7)
    assert (run.faithful, len(run.probe)) == ("yes", 2)
    with pytest.raises(tm.InputError, match="made 5 updates"), tm.capture(at=2, updates=3):
        train(*objects(), 5)
    with pytest.raises(tm.InputError, match="stepped no torch optimizer"), tm.capture(at=2):
        pass


def test_mistakes_get_a_sentence(twins):
    (learner, _, probe), (_, batches, _) = twins
    with pytest.raises(tm.InputError, match="must come from the `updates`"):
        tm.impact(learner, lambda rng: batches, probe)
    with pytest.raises(tm.InputError, match="At most 50,000"):
        tm.capture(at=1, updates=10**6)
    with pytest.raises(tm.InputError, match="only after its `with` block"):
        _ = tm.capture(at=1).learner
    with pytest.raises(ZeroDivisionError), tm.capture(at=1):
        train(*objects(), 3)
        _ = 1 / 0
    assert not torch._C._len_torch_function_stack()


def test_values_by_token_are_rows_of_their_own():
    model, optimizer = parts(nn.Sequential(nn.Linear(2, 1), nn.Flatten()))
    with tm.capture(at=1, updates=2) as run:
        for length in range(2, 100):
            descend(optimizer, model(torch.randn(3, length, 2)).square().mean())
    assert run.learner.predict(model, run.probe[0])[0].shape == (3, 5, 1)
    assert run.learner.outputs == "values"
