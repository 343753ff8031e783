"""A mistake gets one clear sentence, before any training."""

import itertools

import pytest
import torch
import toys
from torch import nn

import trainmem as tm

DATA = toys.batches(2)


def used_up():
    iterator = iter(DATA)
    list(iterator)
    return iterator


def lasts_for_one_repeat():
    stream = iter(DATA * 2)
    return lambda rng: ([next(stream)], [next(stream)], [next(stream)])


def predicting(change, **options):
    return {"learner": {"predict": lambda model, batch: change(model(batch[0])), **options}}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"probe": []}, "probe is empty"),
        ({"probe": used_up()}, "one-shot iterator"),
        ({"probe": DATA[0]}, r"single batch.*\[batch\]"),
        ({"probe": itertools.cycle(DATA)}, "endless"),
        ({"probe": [(DATA[0][0][:0], DATA[0][1][:0])]}, "has a row"),
        ({"histories": toys.fixed(DATA, [], DATA)}, "History A′ is empty"),
        ({"histories": toys.fixed(iter(DATA), DATA, DATA)}, "one-shot iterator"),
        ({"histories": lasts_for_one_repeat()}, "one-shot iterator"),
        ({"histories": toys.fixed(DATA, DATA)}, "three lists"),
        ({"histories": (DATA, DATA, DATA)}, "must be a function"),
        ({"histories": toys.fixed(tm.Phase(DATA, lrr=1), DATA, DATA)}, "did you mean 'lr'"),
        (predicting(lambda out: out.softmax(1)), "outputs='probabilities'"),
        (predicting(lambda out: out, outputs="probabilities"), "declared as probabilities"),
        (predicting(lambda out: out[:, 0]), r"shape \(10,\)"),
        (predicting(lambda out: out.T), "classes on the last axis"),
        (predicting(lambda out: out.argmax(1)), "not class indices"),
        (predicting(lambda out: (out, torch.ones(3))), "mask of shape"),
        (predicting(lambda out: {"out": out}), "is a dict"),
        ({"learner": {"loss": lambda m, b: m(b[0])}}, "scalar"),
        ({"conditions": ["cary"]}, "carry, reset, equalize, transplant"),
        ({"reset": "momentum"}, "weights, buffers, gradients, optimizer, schedule"),
        ({"hidden": ["optimiser.exp_avg"]}, "did you mean 'optimizer'"),
        ({"metrics": ["kl"]}, "tv, js, hellinger"),
        ({"engine": "fast"}, "auto, loop, batched"),
        ({"interval": "normal"}, "pooled-bootstrap"),
        ({"seeds": 3}, "One Learner is one model"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"repeats": 0}, "at least 1"),
        ({"repeats": 10**7}, "at most 1,000,000"),
    ],
)
def test_refused_before_any_update(mistake, message):
    options = {"histories": toys.histories, "probe": toys.PROBE, **mistake}
    learner = toys.trained(**options.pop("learner", {}))
    learner.optimizers[0].register_step_pre_hook(lambda *_: pytest.fail("it trained"))
    with pytest.raises(tm.InputError, match=message):
        tm.backflow(learner, **options)


def test_an_unknown_slot_lists_the_optimizers_own():
    with pytest.raises(tm.InputError, match=r"optimizer\.momentum_buffer"):
        tm.backflow(toys.trained(), toys.histories, toys.PROBE, reset="optimizer.exp_avg")


def test_an_optimizer_of_another_model():
    with pytest.raises(tm.InputError, match="holds none of the model's parameters"):
        tm.Learner(toys.mlp(), toys.momentum(toys.mlp().parameters()))


def test_an_optimizer_from_before_a_layer_was_replaced():
    model = toys.mlp()
    optimizer = toys.momentum(model.parameters())
    model[3] = nn.Linear(6, 5)
    with pytest.raises(tm.InputError, match=r"misses 3\.weight"):
        tm.Learner(model, optimizer)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(), nn.functional.cross_entropy, lambda batch: 0]
)
def test_a_loss_of_other_arguments(loss):
    with pytest.raises(tm.InputError, match=r"loss\(model, batch\)"):
        toys.trained(loss=loss)


def test_a_model_in_place_of_a_learner():
    with pytest.raises(tm.InputError, match=r"Learner\(model, optimizer\)"):
        tm.backflow(toys.mlp(), toys.histories, toys.PROBE)


def test_a_one_cycle_schedule_that_would_run_out():
    learner = toys.trained()
    learner.schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(learner.optimizers[0], 0.1, total_steps=3)
    ]
    with pytest.raises(tm.InputError, match="ends at step 3"):
        tm.backflow(learner, toys.histories, toys.PROBE)
