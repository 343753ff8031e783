"""Plain torch checkpoints. Those of the frameworks are tested with their callbacks."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import toys
from torch import nn, optim

import trainmem as tm
from trainmem.engines.stepping import Stepper


def by_dimension(model):
    return [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == big],
            "weight_decay": 0.5 * big,
        }
        for big in (True, False)
    ]


def head_first(model):
    return [{"params": model[4].parameters(), "lr": 0.1}, {"params": model[:2].parameters()}]


def train(groups=nn.Module.parameters, kind=optim.AdamW, make=toys.cnn):
    torch.manual_seed(0)
    model = make()
    optimizer = kind(groups(model), lr=0.02)
    scheduler = schedule(optimizer)
    for batch in toys.batches(3):
        toys.step(model, optimizer, batch)
        scheduler.step()
    return model, optimizer, scheduler


schedule = partial(optim.lr_scheduler.LinearLR, total_iters=9)


def saved(folder, model, optimizer, scheduler, **changes):
    content = {
        "ema": toys.cnn().state_dict(),
        "net": model.state_dict(),
        "o": optimizer.state_dict(),
        "s": scheduler.state_dict(),
    }
    torch.save({**content, **changes}, folder / "last.pt")
    return folder / "last.pt"


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
@pytest.mark.parametrize(
    "groups", [nn.Module.parameters, nn.Module.named_parameters, by_dimension, head_first]
)
def test_the_next_updates_are_those_of_the_run(tmp_path, groups, kind):
    model, optimizer, scheduler = train(groups, kind)
    compiled = {f"_orig_mod.{name}": value for name, value in model.state_dict().items()}
    learner = tm.Learner.from_checkpoint(
        saved(tmp_path, model, optimizer, scheduler, net=compiled),
        toys.cnn(),
        kind,
        scheduler=schedule,
    )
    for batch in toys.PROBE:
        toys.step(model, optimizer, batch)
        scheduler.step()
        Stepper(learner).step(batch)
    toys.assert_same(learner.model.state_dict(), model.state_dict())


def twins():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.Linear(16, 16)).double()


def test_groups_that_shapes_cannot_settle_need_the_optimizer_itself(tmp_path):
    def backwards(model):
        return [{"params": model[2].parameters(), "lr": 0.1}, {"params": model[1].parameters()}]

    run, model = train(backwards, make=twins), twins()
    with pytest.raises(tm.InputError, match="several ways"):
        tm.Learner.from_checkpoint(saved(tmp_path, *run), model, optim.AdamW)
    learner = tm.Learner.from_checkpoint(
        saved(tmp_path, *run), model, optim.AdamW(backwards(model))
    )
    toys.assert_same(learner.optimizers[0].state_dict(), run[1].state_dict())


def wider():
    model = toys.cnn()
    model[4] = nn.Linear(8, 5)
    return model


@pytest.mark.parametrize(
    ("changes", "make", "kind", "message"),
    [
        ({"o": None}, toys.cnn, optim.AdamW, "no optimizer state"),
        ({}, wider, optim.AdamW, r"4\.weight has shape \(3, 8\)"),
        ({}, toys.cnn, optim.SGD, "not written by SGD"),
        (
            {"net": dict(toys.cnn().named_parameters())},
            toys.cnn,
            optim.AdamW,
            r"no 1\.running_mean",
        ),
        ({"where": Path("data")}, toys.cnn, optim.AdamW, "allow_pickle"),
        ({}, toys.cnn, lambda groups: optim.AdamW(groups[0]["params"][::-1]), "does not fit"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, changes, make, kind, message):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tm.InputError, match=message):
        tm.Learner.from_checkpoint(saved(tmp_path, *train(), **changes), model, kind)
    toys.assert_same(model.state_dict(), before)
