"""The kind of outputs follows from the loss, and set-ups other than a classifier work."""

import copy
from functools import partial

import ema_pytorch
import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional as F

import trainmem as tm
from trainmem.learner.borrowing import borrowed


def network(width, *last):
    torch.manual_seed(0)
    attention = nn.Softmax(-1)  # inside the model, so it says nothing about the outputs
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 6), attention, nn.Linear(6, width), *last
    ).double()


def learner(loss, width=3, last=(), **options):
    model = network(width, *last)
    return tm.Learner(
        model, toys.adamw(model.parameters()), loss=lambda m, b: loss(m(b[0]), b[1]), **options
    )


@pytest.mark.parametrize(
    ("loss", "shape", "kind"),
    [
        (F.cross_entropy, {}, "logits"),
        (lambda o, y: F.cross_entropy(o[:-1], y[1:]), {}, "logits"),
        (lambda o, y: -(o / 2).log_softmax(1)[:, 0].mean(), {}, "logits"),
        (F.nll_loss, {"last": [nn.LogSoftmax(1)]}, "logits"),
        (lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], y / 2.0), {"width": 1}, "logits"),
        (lambda o, y: F.mse_loss(o[:, 0], y.double()), {"width": 1}, "values"),
        (lambda o, y: o.square().mean(), {}, "values"),
        (lambda o, y: o.square().mean(), {"width": 1, "last": [nn.Sigmoid()]}, "values"),
        (lambda o, y: F.binary_cross_entropy_with_logits(o, F.one_hot(y, 3) / 1.0), {}, "values"),
        (lambda o, y: F.cross_entropy(o @ o.T, torch.arange(len(o))), {}, "values"),
    ],
)
def test_the_loss_decides(loss, shape, kind):
    with borrowed(learner(loss, **shape), toys.PROBE) as engine:
        assert engine.outputs == kind and bool(engine.remarks) == (kind == "values")


def test_a_custom_step_decides_too():
    model = network(3)
    optimizer = toys.adamw(model.parameters())

    def step(model, batch):
        model(batch[0]).square().mean().backward()
        optimizer.step()

    given = tm.Learner(model, optimizer, step=step)
    before = toys.everything(given)
    with borrowed(given, toys.PROBE) as engine:
        assert engine.metrics == ("rms",)
    toys.assert_same(toys.everything(given), before)


def test_a_loss_that_shows_nothing_asks():
    result = tm.backflow(
        toys.scalar(), toys.fixed([1.0], [2.0], [3.0]), toys.SCALAR_PROBE, repeats=1
    )
    assert result.metric == "tv" and "outputs='values'" in result.cautions()[0]


def test_a_regression_far_from_zero_is_not_saturated_unless_declared_logits():
    def far(**options):
        built = learner(lambda o, y: F.mse_loss(o[:, 0], 150.0 + y.double()), 1, **options)
        nn.init.constant_(built.model[3].bias, 150)
        unlabelled = [toys.PROBE[0][0]]
        return tm.backflow(built, toys.histories, unlabelled, repeats=8, conditions="transplant")

    assert far().hidden_memory == "yes"
    with pytest.warns(tm.TrainmemWarning, match="saturated.*outputs='values'"):
        far(outputs="logits")


def test_a_batch_needs_no_label():
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    own = tm.Learner(model, toys.adamw(model.parameters()), loss=lambda m, x: F.mse_loss(m(x), x))
    result = tm.backflow(own, toys.fixed([x], [-x], [x]), [2 * x], repeats=1, conditions="carry")
    own.optimizers[0].step(lambda: own.loss(model, x).backward() or torch.zeros(()))
    assert result.losses["A"][0] == pytest.approx(own.loss(model, 2 * x).item())


@pytest.mark.parametrize("reads_the_average", [False, True])
def test_an_average_that_holds_the_model(reads_the_average):
    base = toys.trained()
    averaged = partial(ema_pytorch.EMA, beta=0.5, update_after_step=0, update_every=1)
    ema = averaged(base.model)
    a, a_prime, b = toys.histories(np.random.default_rng([0, 0]))

    def twin(batches):
        model, optimizer = copy.deepcopy((base.model, base.optimizers[0]))
        average = averaged(model)
        for batch in batches:
            toys.step(average.model, optimizer, batch)
            average.update()
        return (average if reads_the_average else average.model)(toys.PROBE[0][0]).softmax(1)

    predict = (lambda model, batch: ema(batch[0])) if reads_the_average else None
    given = tm.Learner(base.model, base.optimizers, average=ema, predict=predict)
    result = tm.backflow(given, toys.histories, toys.PROBE[:1], repeats=1)
    expected = (twin(a + b) - twin(a_prime + b)).abs().sum(1).mean().item() / 2
    assert toys.values(result, "d2", condition="carry") == pytest.approx(expected)
    assert result.frame["hidden"][0] == ("optimizer" if reads_the_average else "average, optimizer")
    assert not result.cautions()
