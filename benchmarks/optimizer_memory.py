"""Half-life and shares for five optimizers on one task: the table in docs/where-and-how-long.md."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import trainmem as tm
from trainmem.learner.stepping import Stepper
from trainmem.zoo.optimizers import OPTIMIZERS

x, y = load_digits(return_X_y=True)
rows = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))
train, held_out = random_split(rows, [1297, 500], torch.Generator().manual_seed(0))


def interval(row, digits):
    return f"{row['mean']:.{digits}f} ± {row['high'] - row['mean']:.{digits}f}"


print("| Optimizer | Held-out loss | Half-life | Share of `weights` | Share of `optimizer` |")
for name in sys.argv[1:] or ("sgd", "momentum", "nesterov", "rmsprop", "adamw"):

    def build(seed, name=name):
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        learner = tm.Learner(model, OPTIMIZERS[name](model.parameters()))
        stepper = Stepper(learner)
        for _ in range(10):
            for batch in DataLoader(train, 32, shuffle=True):
                stepper.step(batch)
        return learner

    common = {"probe": held_out, "seeds": 5, "repeats": 16, "metrics": ["tv"]}
    shares = tm.attribute(build, tm.histories.rows(train), **common).summary.set_index("carrier")
    curve = tm.memory_curve(
        build, tm.histories.rows(train, b_steps=100), conditions="carry", **common
    )
    loss = tm.backflow(build, tm.histories.rows(train), conditions="carry", **common).losses["A"][0]
    decay = curve.summary.iloc[-1]  # its interval is not symmetric
    life = "{mean:.1f} ({low:.1f} to {high:.1f})".format(**decay) if curve.half_life else "none"
    figures = (interval(shares.loc[carrier], 4) for carrier in ("weights", "optimizer"))
    print(f"| {name} | {loss:.2f} | {life} | {' | '.join(figures)} |", flush=True)
