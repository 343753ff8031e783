"""A step that no replay can follow is never called faithful, and its line is named."""

import inspect
import os
import random

import numpy as np
import pytest
import torch
from tapes.steps import batch, descend, loss_of, network, parts
from torch import nn
from torch.nn import functional as F

import trainmem as tm


def recorded(step):
    with pytest.warns(tm.TrainmemWarning, match="own step"), tm.capture(at=3, updates=5) as run:
        for update in range(1, 100):
            step(update)
    return run


def names_the_line(run, step):
    lines, first = inspect.getsourcelines(step)
    (number,) = (first + at for at, line in enumerate(lines) if line.endswith("# at fault\n"))
    return f"test_proof.py:{number}" in run.reason


def a_weight_follows_the_loss(model, optimizer):
    seen = {"loss": 1.0}

    def step(update):
        loss = loss_of(model, update)
        descend(optimizer, loss / seen["loss"])
        seen["loss"] = loss.item()  # at fault

    return step


def a_high_loss_is_skipped(model, optimizer):
    def step(update):
        loss = loss_of(model, update)
        if loss < 50:  # at fault
            descend(optimizer, loss)

    return step


def hard_rows_are_mined(model, optimizer):
    def step(update):
        x, y = batch(update)
        with torch.no_grad():
            losses = F.cross_entropy(model(x), y, reduction="none").numpy()  # at fault
        hard = np.argsort(losses)[-4:]
        descend(optimizer, F.cross_entropy(model(x[hard]), y[hard]))

    return step


def confident_rows_are_counted(model, optimizer):
    def step(update):
        x, y = batch(update)
        logits = model(x)
        sure = logits[logits.amax(1) > 0]
        count = len(sure)  # at fault
        descend(optimizer, F.cross_entropy(logits, y) + sure.sum() / (1 + count))

    return step


def the_rate_follows_the_loss(model, optimizer):
    def step(update):
        descend(optimizer, loss := loss_of(model, update))
        optimizer.param_groups[0]["lr"] = 0.01 * float(loss.detach())  # at fault

    return step


@pytest.mark.parametrize(
    "make",
    [
        a_weight_follows_the_loss,
        a_high_loss_is_skipped,
        hard_rows_are_mined,
        confident_rows_are_counted,
        the_rate_follows_the_loss,
    ],
)
def test_a_value_that_may_come_back_leaves_it_unknown(make):
    run = recorded(step := make(*parts()))
    assert run.faithful == "unknown" and names_the_line(run, step)
    result = tm.impact(run.learner, lambda rng: run.updates[:1], run.probe[:2], repeats=1)
    assert str(result).startswith("Is the replay the script's own step? Cannot tell.")


def a_state_is_handed_on(model, optimizer):
    memory = [torch.zeros(8, 3)]

    def step(update):
        x, y = batch(update)
        logits = model(x) + memory[0]  # at fault
        descend(optimizer, F.cross_entropy(logits, y))
        memory[0] = logits.detach()

    return step


def a_queue_is_filled_in_place(model, optimizer):
    queue = torch.zeros(16, 3)

    def step(update):
        x, y = batch(update)
        logits = model(x)
        negatives = queue.clone()  # at fault
        descend(optimizer, F.cross_entropy(logits, y) + (logits @ negatives.T).mean())
        queue[update % 2 * 8 : update % 2 * 8 + 8] = logits.detach()

    return step


def a_hook_collects_features(model, optimizer):
    features = []
    model[0].register_forward_hook(lambda *call: features.append(call[2]))

    def step(update):
        loss = loss_of(model, update)
        descend(optimizer, loss + features.pop().square().mean())  # at fault

    return step


def a_hook_counts(model, optimizer):
    calls = []
    model[0].register_forward_hook(lambda *call: call[2] / len(calls.append(1) or calls))

    def step(update):
        x, y = batch(update)
        logits = model(x) + model[0](x)[:, :3]  # at fault
        descend(optimizer, F.cross_entropy(logits, y))

    return step


def numpy_decays_a_weight(model, optimizer):
    view = model[0].weight.detach().numpy()

    def step(update):
        optimizer.zero_grad()
        loss_of(model, update).backward()
        optimizer.step()  # at fault
        view[:] *= 0.9

    return step


@pytest.mark.parametrize(
    "make",
    [
        a_state_is_handed_on,
        a_queue_is_filled_in_place,
        a_hook_collects_features,
        a_hook_counts,
        numpy_decays_a_weight,
    ],
)
def test_a_step_that_is_no_function_of_the_state_is_refused(make):
    run = recorded(step := make(*parts()))
    assert run.faithful == "no" and names_the_line(run, step), run.reason


def test_a_result_on_an_unfaithful_replay_has_no_finding(tmp_path, undrawn):
    run = recorded(numpy_decays_a_weight(*parts()))
    data = lambda rng: run.updates[:2]  # noqa: E731
    tm.impact(run.learner, data, run.probe[:2], repeats=2, changes="moments zeroed", out=tmp_path)
    result = tm.load(tmp_path)
    (finding,) = result.to_dict()["findings"]
    assert finding["answer"].startswith("No") and result.to_dict()["capture"]["faithful"] == "no"
    assert set(result.verdicts["effect"]) == {"unclear"} and result.recommendation is None
    assert (
        "moments zeroed"
        not in str(result) + (tmp_path / "report.html").read_text().split("Settings")[0]
    )


def test_updates_that_cannot_be_replayed_refuse_a_measurement():
    run = recorded(a_state_is_handed_on(*parts()))
    with pytest.raises(tm.InputError, match="A tensor from"):
        tm.impact(run.learner, lambda rng: run.updates, run.probe)


def noisy(size):
    model, optimizer = parts(network(norm=False))
    source = torch.Generator()

    def round_anew(gradient):
        source.manual_seed(int.from_bytes(os.urandom(4), "big"))
        return gradient * (1 + size * torch.randn(gradient.shape, generator=source))

    for parameter in model.parameters():
        parameter.register_hook(round_anew)
    return model, optimizer


def test_rounding_noise_is_faithful_and_hides_no_fault():
    model, optimizer = noisy(1e-6)
    with tm.capture(at=3, updates=8) as run:
        for update in range(1, 100):
            descend(optimizer, loss_of(model, update))
    assert run.faithful == "yes" and "up to rounding" in run.reason
    assert recorded(numpy_decays_a_weight(*noisy(1e-6))).faithful == "no"


def test_too_much_noise_leaves_it_unknown():
    model, optimizer = noisy(2.0)
    run = recorded(lambda update: descend(optimizer, loss_of(model, update)))
    assert run.faithful == "unknown" and "use_deterministic_algorithms" in run.reason


class DropsLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.extra = network(), nn.Linear(6, 6)

    def forward(self, x):
        return self.net(x + self.extra(x) * (self.training and random.random() < 0.5))


def test_no_seed_is_needed():
    torch.seed(), random.seed()
    model, optimizer = parts(DropsLayers())
    with tm.capture(at=0, updates=4) as run:
        while True:
            descend(optimizer, model(torch.randn(8, 6)).square().mean())
    assert run.faithful == "yes" and not optimizer.state
