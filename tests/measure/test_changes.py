"""Changes as users type them, against the same change made by hand."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trainmem as tm
from trainmem.errors import InputError
from trainmem.learner.settings import Setting
from trainmem.measure.changes import compression
from trainmem.measure.changes.parsing import STATE_CHANGES, parsed
from trainmem.measure.changes.state import CHANGES

ROWS = torch.randn(9, 16, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
*BATCHES, PROBE = [(x, x[:, :3].argmax(1)) for x in ROWS]


def parts(lr=0.05, betas=(0.9, 0.999), eps=1e-8, decay=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": decay}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr, betas, eps)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(model, optimizer, scheduler, clip, batches=BATCHES):
    for x, y in batches:
        cross_entropy(model(x), y).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return cross_entropy(model(PROBE[0]), PROBE[1]).item()


BY_HAND = {
    "lr*0.5": {"lr": 0.025},
    " LR / 10 + Beta2 = 0.9": {"lr": 0.005, "betas": (0.9, 0.9)},
    "beta1=0.5+eps=1e-2": {"betas": (0.5, 0.999), "eps": 0.01},
    "weight_decay=1e+0": {"decay": 1.0},  # the biases stay spared
    "clip=0.1": {"clip": 0.1},
    "clip=50": {"clip": 50},  # looser than the step's own
}


@pytest.mark.parametrize("own_clip", [None, 0.3])
@pytest.mark.parametrize("way", ["loop", "auto", "replay"])
def test_a_hyperparameter_acts_as_if_it_were_set_by_hand(way, own_clip):
    model, optimizer, scheduler = parts()
    if way == "replay":
        with tm.capture(at=0, updates=8) as run:
            train(model, optimizer, scheduler, own_clip, [*BATCHES, PROBE, PROBE])
        learner, data, probe = run.learner, run.updates, run.probe[:1]
    else:
        learner = tm.Learner(model, optimizer, scheduler=scheduler, clip=own_clip)
        data, probe = BATCHES, [PROBE]
    engine = "loop" if way == "replay" else way
    result = tm.impact(
        learner, lambda rng: data, probe, changes=list(BY_HAND), repeats=1, points=2, engine=engine
    )
    final = result.frame[result.frame["step"] == 8].set_index("change")["loss"]
    for text, given in BY_HAND.items():
        settings = {name: value for name, value in given.items() if name != "clip"}
        expected = train(*parts(**settings), given.get("clip", own_clip))
        assert final[text] == pytest.approx(expected, rel=1e-9), text


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_changes_of_state_are_joined_and_compressed_as_by_hand(engine):
    live = parts()
    train(*live, None)

    def by_hand(edits):
        model, optimizer, scheduler = copy.deepcopy(live)
        for slots in optimizer.state.values():
            for name, edit in edits.items():
                slots[name] = edit(slots[name])
        return train(model, optimizer, scheduler, None)

    def factored(values):
        return values if values.ndim == 1 else compression.factored(values)

    expected = {
        "optimizer in 8 bits": dict.fromkeys(("exp_avg", "exp_avg_sq"), compression.in_eight_bits),
        "second moment factored": {"exp_avg_sq": factored},
    }
    if engine == "loop":
        joined = {"exp_avg": torch.zeros_like, "exp_avg_sq": factored}
        expected["first moment dropped + second moment factored"] = joined
    learner = tm.Learner(live[0], live[1], scheduler=live[2])
    result = tm.impact(
        learner, lambda rng: BATCHES, [PROBE], changes=list(expected), repeats=2, engine=engine
    )
    final = result.frame[result.frame["step"] == 8].groupby("change")["loss"].mean()
    for name, edits in expected.items():
        assert final[name] == pytest.approx(by_hand(edits), rel=1e-7), name
    saved = result.verdicts.set_index("change")["bytes_saved"]
    assert saved["second moment factored"] == 8 * (48 - 14 + 24 - 11)


def test_compression_keeps_what_it_can():
    values = torch.randn(3, 700, generator=torch.Generator().manual_seed(0))
    for tensor in (values, values**4):
        kept = compression.in_eight_bits(tensor)
        assert len(kept.flatten()[:256].unique()) <= 256
        assert 1e-4 < (kept - tensor).norm() / tensor.norm() < 0.02
        assert (kept.sign() == tensor.sign()).all()
    assert not compression.in_eight_bits(torch.zeros(5)).any()
    product = torch.outer(torch.arange(1.0, 4), torch.arange(1.0, 6))
    np.testing.assert_allclose(compression.factored(product), product, rtol=1e-6)


def test_the_names_that_are_read_without_torch_are_those_of_the_changes():
    assert tuple(CHANGES) == STATE_CHANGES
    assert parsed("Optimizer reset+warm-up + β2=.9") == (
        ("optimizer reset", "warm-up alone"),
        (Setting("beta2", 0.9),),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr*", "followed by one number"),
        ("lr*-1", "0 or more"),
        ("lr*0.5, beta2=0.9", r"Join several changes with \+"),
        ("beta2=1", "below 1"),
        ("clip=0", "above 0"),
        ("lr*2+lr*3", "twice"),
        ("optimiser reset", "optimizer reset"),
        ("lr=0.1", r"ambiguous.*lr\*0.5"),
        ("weight_decy=0", "weight_decay"),
    ],
)
def test_a_change_that_cannot_be_made_says_why(text, message):
    model, optimizer, scheduler = parts()
    learner = tm.Learner(model, optimizer, scheduler=scheduler)
    with pytest.raises(InputError, match=message):
        tm.impact(learner, lambda rng: BATCHES, [PROBE], changes=[text], repeats=1)
