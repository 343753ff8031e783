"""The batched engine against the loop, and when `auto` may take it."""

import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from torch import nn

import trainmem as tm
from trainmem.learner.batchable import ELEMENTWISE
from trainmem.measure.runner import engine_choice as choice


def assert_engines_agree(measure, *arguments, **options):
    loop, batched = (
        measure(*arguments, repeats=3, engine=e, **options) for e in ("loop", "batched")
    )
    assert batched.manifest["engine"]["name"] == "batched"
    pd.testing.assert_frame_equal(loop.frame, batched.frame, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_every_elementwise_optimizer(kind):
    learner = toys.trained(optimizer=partial(kind, lr=0.02))
    assert_engines_agree(tm.backflow, learner, toys.histories, toys.PROBE)


def test_batchnorm_clipping_groups_frozen_weights_a_schedule_and_overrides():
    torch.manual_seed(0)
    model = toys.cnn()
    model[1].bias.requires_grad_(False)
    groups = [{"params": model[:2].parameters(), "lr": 0.3}, {"params": model[4].parameters()}]
    optimizer = torch.optim.SGD(
        groups, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=8)

    def histories(rng):
        a, a_prime, b = toys.histories(rng)
        return a, tm.Phase(a_prime + a[:1], momentum=0.5), b

    def smoothed(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)

    learner = tm.Learner(model, optimizer, scheduler=scheduler, clip=0.3, loss=smoothed)
    before = toys.everything(learner)
    assert_engines_agree(tm.backflow, learner, histories, toys.PROBE)
    toys.assert_same(toys.everything(learner), before)


def test_attention_over_masked_dict_batches():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
            self.head = nn.Linear(4, 3)

    def predict(model, batch):
        return model.head(model.layer(batch["x"])), batch["x"][..., 0] > 0

    def as_dicts(batches):
        return [{"x": x[:, 0]} for x, _ in batches]

    model = Tagger().double()
    learner = tm.Learner(
        model,
        toys.momentum(model.parameters()),
        predict=predict,
        loss=lambda m, b: predict(m, b)[0].square().mean(),
    )
    assert_engines_agree(
        tm.backflow,
        learner,
        lambda rng: [as_dicts(p) for p in toys.histories(rng)],
        as_dicts(toys.PROBE),
    )


def test_plain_numbers_as_batches():
    assert_engines_agree(
        tm.backflow, toys.scalar(), lambda rng: rng.normal(size=(3, 2)).tolist(), toys.SCALAR_PROBE
    )


@pytest.mark.parametrize(
    ("measure", "histories", "options"),
    [
        (tm.attribute, toys.histories, {}),
        (tm.attribute, toys.histories, {"by": "layer", "orders": 4}),
        (tm.memory_curve, toys.histories, {}),
        (tm.probe_sensitivity, toys.histories, {}),
        (
            tm.tomography,
            lambda rng: dict(zip("xyz", toys.histories(rng, k=1), strict=True)),
            {"slots": 2},
        ),
        (tm.switch, lambda rng: toys.histories(rng)[0], {"lr": 0.01, "old_probe": toys.batches(1)}),
    ],
)
def test_every_measurement(measure, histories, options):
    learner = toys.trained(model=toys.cnn, optimizer=toys.adamw)
    assert_engines_agree(measure, learner, histories, toys.PROBE, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_gpu():
    model = toys.mlp().cuda()
    assert_engines_agree(
        tm.backflow, tm.Learner(model, toys.adamw(model.parameters())), toys.histories, toys.PROBE
    )


def branching(model, batch):
    loss = toys.loss(model, batch)
    return loss if loss.item() < 5 else loss / 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": lambda: toys.mlp(nn.Dropout())}, "draws random numbers"),
        ({"loss": lambda m, b: toys.loss(m, b) * np.random.rand()}, "draws random numbers"),
        ({"loss": lambda m, b: toys.loss(m, b) * random.random()}, "draws random numbers"),
        ({"loss": branching}, "fails under vmap"),
        ({"optimizer": torch.optim.Adafactor}, "Adafactor"),
        ({"accumulate": 2}, "accumulation"),
    ],
)
def test_auto_takes_the_loop_and_batched_is_refused(options, reason):
    learner = toys.trained(**options)
    engine = tm.backflow(learner, toys.histories, toys.PROBE, conditions="carry").manifest["engine"]
    assert engine["name"] == "loop" and reason in engine["reason"]
    with pytest.raises(tm.InputError, match=reason):
        tm.backflow(learner, toys.histories, toys.PROBE, engine="batched")


def test_a_disagreement_on_the_trial_is_caught():
    learner = toys.trained()
    learner.model[1].weight.register_hook(lambda gradient: 2 * gradient)  # unseen by stacked copies
    result = tm.backflow(learner, toys.histories, toys.PROBE, conditions="carry")
    assert "disagrees" in result.manifest["engine"]["reason"]


@pytest.mark.parametrize(("gain", "name"), [(0, "batched"), (1e9, "loop")])
def test_auto_goes_by_the_gain(monkeypatch, gain, name):
    monkeypatch.setattr(choice, "LEAST_GAIN", gain)
    assert (
        tm.backflow(toys.trained(), toys.histories, toys.PROBE).manifest["engine"]["name"] == name
    )


def test_a_later_block_with_ragged_batches_falls_back(monkeypatch):
    monkeypatch.setattr(choice, "LEAST_GAIN", 0)
    monkeypatch.setattr(choice, "CPU_WIDTH", 16)

    def ragged(rng):
        a, a_prime, b = toys.histories(rng)
        late = rng.bit_generator.seed_seq.entropy[1] == 17
        return a, a_prime, toys.batches(2, rows=5) if late else b

    auto, loop = (
        tm.backflow(toys.trained(), ragged, toys.PROBE, repeats=18, engine=e)
        for e in ("auto", "loop")
    )
    pd.testing.assert_frame_equal(auto.frame, loop.frame, rtol=1e-7, atol=1e-11)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x[:, 0])[0][:, -1])


def normalised():
    model = toys.mlp()
    nn.utils.parametrizations.spectral_norm(model[1])
    return model


@pytest.mark.parametrize(
    "make",
    [lambda: Recurrent().double(), normalised, lambda: torch.compile(toys.mlp(), backend="eager")],
)
def test_whatever_auto_makes_of_a_model_its_training_goes_on_unchanged(make):
    measured, untouched = (toys.trained(model=make) for _ in range(2))
    auto, loop = (
        tm.backflow(measured, toys.histories, toys.PROBE, conditions="carry", engine=e)
        for e in ("auto", "loop")
    )
    pd.testing.assert_frame_equal(auto.frame, loop.frame, rtol=1e-7, atol=1e-11)
    for learner in (measured, untouched):
        toys.step(learner.model, learner.optimizers[0], toys.PROBE[0])
    toys.assert_same(measured.model.state_dict(), untouched.model.state_dict())
