"""Small learners and data for the tests."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import trainmem as tm

CONDITIONS = ("carry", "reset", "equalize", "transplant")
SCALAR_PROBE = [torch.zeros(1)]


class OneWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))


def scalar(lr=0.1, momentum=0.9, loss=lambda model, c: (model.w - c) ** 2 / 2, **options):
    """One weight w, and the prediction sigmoid(w)."""
    model = OneWeight()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    options = {"predict": lambda model, batch: model.w.reshape(1, 1), **options}
    return tm.Learner(model, optimizer, loss=loss, **options)


def fixed(*phases):
    return lambda rng: phases


FSDP_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp = pytest.mark.skipif(not FSDP_ON_CPU, reason="this torch runs FSDP on GPUs only")


def batches(count, seed=0, rows=8, dtype=torch.float64):
    source = torch.Generator().manual_seed(int(seed))
    x = torch.randn(count, rows, 1, 4, 4, generator=source, dtype=dtype)
    return [(images, images.flatten(1)[:, :3].argmax(1)) for images in x]


def histories(rng, k=2, dtype=torch.float64):
    drawn = batches(3 * k, int(rng.integers(2**31)), dtype=dtype)
    return drawn[:k], drawn[k : 2 * k], drawn[2 * k :]


def histories32(rng):
    return histories(rng, dtype=torch.float32)


PROBE = batches(2, seed=99, rows=10)
PROBE32 = batches(2, seed=99, rows=10, dtype=torch.float32)


def mlp(*middle):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), *middle, nn.Linear(6, 3)
    ).double()


def cnn(*middle):
    layers = (nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh(), *middle)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)).double()


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02)


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def step(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        return value

    optimizer.step(closure)


def trained(seed=0, model=mlp, optimizer=momentum, **options):
    torch.manual_seed(seed)
    net = model()
    built = optimizer(net.parameters())
    for batch in batches(3, seed=seed, dtype=next(net.parameters()).dtype):
        step(net, built, batch)
    return tm.Learner(net, built, **options)


def values(result, column, **where):
    rows = result.frame
    for name, wanted in {"metric": "tv", **where}.items():
        rows = rows[rows[name] == wanted]
    assert len(rows), where  # or any claim about all of them would hold
    return rows[column].to_numpy()


def line(table, **where):
    for name, wanted in where.items():
        table = table[table[name] == wanted]
    assert len(table) == 1
    return table.iloc[0]


def everything(learner):
    """All that the caller can see, read without trainmem's own capture."""
    parts = (
        learner.model,
        *learner.optimizers,
        *learner.schedulers,
        learner.scaler,
        learner.average,
    )
    seen = [part.state_dict() for part in parts if hasattr(part, "state_dict")]
    seen += [list(learner.model.buffers()), [p.grad for p in learner.model.parameters()]]
    seen += [
        [m.training for m in learner.model.modules()],
        [p.requires_grad for p in learner.model.parameters()],
    ]
    return copy.deepcopy([*seen, torch.get_rng_state(), np.random.get_state(), random.getstate()])


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        assert_same([first[key] for key in first], [second[key] for key in first])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, torch.Tensor | np.ndarray):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    else:
        assert first == second
