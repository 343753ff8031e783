"""Causes of a spike other than a batch, in a recorded script, and remedies that hold."""

import inspect

import pytest
import torch
from torch import nn

import trainmem as tm
from trainmem.measure.spike.run import explain_spike

AT, FAULT, COUNT = 60, 72, 26
# The losses are returned, so the source cannot show that they never come back into the step.
pytestmark = pytest.mark.filterwarnings("ignore:The replay may not be")


def train(fault, most_rate=float("inf")):
    torch.manual_seed(0)
    dropout = nn.Dropout(0.5 if fault == "mode" else 0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), dropout, nn.Linear(16, 1))
    kind = torch.optim.SGD if fault == "warm-up" else torch.optim.Adam
    optimizer, losses = kind(model.parameters(), lr=0.05), []
    for update, x in enumerate(torch.randn(200, 64, 6), 1):
        y = x[:, :2].sum(1, keepdim=True) / 2 + 0.05 * torch.randn(64, 1)
        if fault == "data" and update >= FAULT:
            y = y + x[:, 5:]
        if fault == "warm-up":
            optimizer.param_groups[0]["lr"] = min(most_rate, 0.5 * 1.04 ** (update - FAULT))
        if update == 20:
            model.eval()  # left
        if update == FAULT:
            model.train()  # taken up
            if fault == "cleared":
                optimizer.state.clear()  # cleared
            if fault == "zeroed":
                optimizer.state[model[0].weight]["exp_avg_sq"].zero_()  # zeroed
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def line_of(comment):
    lines, first = inspect.getsourcelines(train)
    return f":{first + next(at for at, line in enumerate(lines) if f'# {comment}' in line)}"


def explained(fault, later=4):
    with tm.capture(AT, COUNT + later) as run:
        train(fault)
    return explain_spike(run.learner, run.updates, run.probe[:2], None, COUNT)


def test_a_model_that_was_left_in_eval_mode():
    result = explained("mode").to_dict()
    assert (result["cause"], result["recommendation"]) == ("mode", "stay in training mode")
    evidence = result["evidence"]
    assert evidence["update"] == FAULT and evidence["line"].endswith(line_of("taken up"))
    assert evidence["eval_line"].endswith(line_of("left"))


@pytest.mark.parametrize("fault", ["cleared", "zeroed"])
def test_an_optimizer_that_is_reset(fault):
    result = explained(fault).to_dict()
    assert (result["cause"], result["recommendation"]) == ("state reset", "keep the state")
    assert result["evidence"]["update"] == FAULT
    assert result["evidence"]["line"].endswith(line_of(fault))


def test_data_that_change_for_good_are_no_bad_batches():
    result = explained("data").to_dict()
    assert (result["cause"], result["onset"], result["culprits"]) == ("data", FAULT, [])
    assert result["recommendation"] == "shuffle"


def test_a_flip_that_shows_only_later_is_not_taken_for_a_stale_second_moment():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.BatchNorm1d(32, momentum=0.0), nn.ReLU(), nn.Linear(32, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with tm.capture(222, 52) as run:
        for update in range(1, 400):
            x = 3 * torch.randn(128, 8, generator=torch.Generator().manual_seed(update))
            if update == 230:
                model.eval()
            optimizer.zero_grad()
            (model(x) - x.sum(1, True)).square().mean().backward()
            optimizer.step()
    result = explain_spike(run.learner, run.updates, run.probe[:8], None, 48).to_dict()
    assert (result["cause"], result["evidence"]["update"]) == ("mode", 230)


def test_a_flip_of_the_mode_that_does_nothing_is_not_blamed():
    assert explained("none").to_dict()["cause"] == "none"


def test_the_remedy_for_a_warm_up_holds_in_the_script_itself():
    result = explained("warm-up", later=40)
    assert result.to_dict()["cause"] == "rate" and result.page().html()
    trials = result.trials.query("remedy == 'hold the rate'")
    assert result.recommendation == "hold the rate"
    assert len(trials) == 3 and trials["holds"].all()
    mended = train("warm-up", most_rate=result.to_dict()["evidence"]["before"])
    assert max(mended[AT:]) < 0.1 < max(train("warm-up")[AT : AT + COUNT])
    # A lower rate has no spike within the window, but only puts it off.
    (lower,) = result.trials.query("remedy == 'lr*0.3'").itertuples()
    assert lower.spikes_at > AT + COUNT and not lower.holds


def test_a_second_moment_that_has_decayed_is_named_with_a_layer_and_an_epsilon():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    batch = x, x[:, :1]

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    def step():
        optimizer.zero_grad()
        (value := loss(model, batch)).backward()
        optimizer.step()
        return value.item()

    optimizer = torch.optim.Adam(model.parameters(), 0.03, betas=(0.5, 0.9))
    losses = [step()]
    while losses[-1] < 3 * min(losses):  # until it has been learnt, and begins to be lost
        losses.append(step())
    result = tm.spike(tm.Learner(model, optimizer, loss=loss), [batch] * 40, [batch]).to_dict()
    assert result["cause"] == "second moment" and result["evidence"]["layer"] in ("weight", "bias")
    assert result["recommendation"].startswith("eps=")
