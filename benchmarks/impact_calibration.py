"""How often the intervals of `impact` cover, and how often a verdict of `harmful` is false.

Each case measures one pool of repeats on the digits, and draws 300 measurements from it.
"""

import copy
import sys
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import trainmem as tm
from trainmem.learner.stepping import Stepper
from trainmem.stats.excess import PARTS, Excess

DRAWS, STEPS = 300, 20
rng = np.random.default_rng(0)
x, y = load_digits(return_X_y=True)
mixed = rng.permutation(len(y))
x, y = torch.tensor(x[mixed] / 16).float(), torch.tensor(y[mixed])
train, probe = TensorDataset(x[:1200], y[:1200]), [(x[1200:], y[1200:])]
data = tm.histories.batches(train, steps=STEPS)


def build(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, 10))
    learner = tm.Learner(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    for batch in tm.histories.batches(train, steps=100)(np.random.default_rng(0)):
        Stepper(learner).step(batch)
    return learner


def false_alarms(label, pool, counts, change=lambda frame: frame):
    repeats = [rows for _, rows in pool.frame.groupby("repeat")]
    for count in counts:
        effects = []
        for _ in range(DRAWS):
            chosen = rng.choice(len(repeats), count, replace=False)
            frame = change(pd.concat([repeats[index] for index in chosen], ignore_index=True))
            effects.append(type(pool)(frame, pool.manifest).verdicts["effect"][0])
        shares = ", ".join(f"{e} {effects.count(e) / DRAWS:.1%}" for e in sorted(set(effects)))
        print(f"{label}, {count} repeats: {shares}", flush=True)


def masks():
    pool = tm.impact(build(0.3), data, probe, changes="rng lost", repeats=128)
    false_alarms("Redrawn dropout masks", pool, (4, 16))


def one_order(frame):
    """As if the stream had been the first repeat's in all of them."""
    parts = list(frame.filter(like="excess_part"))
    first = {name: np.resize(frame[name][:STEPS], len(frame)) for name in ("loss", *parts)}
    excess = first["loss"] - frame["reference"]
    # The pool has no part's loss by itself, so the probe's error is left out: the harder case.
    return frame.assign(loss=first["loss"], excess=excess, **dict.fromkeys(parts, np.nan))


def orders():
    pool = tm.order_cost(build(), data, probe, mimic=False, repeats=256)
    false_alarms("An independent stream", pool, (8, 32))
    false_alarms("One independent order, the same in every repeat", pool, (8, 32), one_order)


def coverage():
    """The excess of a reset, by repeat, held-out row and step. Repeats and rows are drawn anew."""
    learner, table = build(), []
    saved = [tensor.clone() for tensor in learner.model.parameters()]
    optimizer, state = learner.optimizers[0], copy.deepcopy(learner.optimizers[0].state_dict())
    by_row = partial(nn.functional.cross_entropy, target=probe[0][1], reduction="none")
    for repeat in range(128):
        losses = []
        for keep in (False, True):
            torch._foreach_copy_([p.data for p in learner.model.parameters()], saved)
            optimizer.load_state_dict(copy.deepcopy(state if keep else {**state, "state": {}}))
            for batch in data(np.random.default_rng(repeat)):
                Stepper(learner).step(batch)
                losses.append(by_row(learner.model(probe[0][0])).detach().numpy())
        table.append(np.subtract(losses[:STEPS], losses[STEPS:]).T)
    table = np.array(table, dtype=float)
    truth = table.mean(axis=(0, 1))
    for count, rows in ((4, 64), (16, 64), (4, 512), (16, 512)):
        covered, harmful = [], []
        for _ in range(DRAWS):
            run = table[rng.integers(128, size=count)][:, rng.integers(table.shape[1], size=rows)]
            excess = Excess(run.mean(1), run.mean(0).reshape(PARTS, -1, STEPS).mean(1))
            low, high = excess.interval()
            covered.append((low <= truth) & (truth <= high))
            harmful.append(excess.effect(truth.max()))
        wrong = ", ".join(f"{e} {harmful.count(e) / DRAWS:.1%}" for e in ("harmful", "harmless"))
        print(
            f"A reset, {count} repeats and {rows} probe rows: covers {np.mean(covered):.1%}; "
            f"with the margin at its peak, {wrong}",
            flush=True,
        )


for case in sys.argv[1:] or ("masks", "orders", "coverage"):
    {"masks": masks, "orders": orders, "coverage": coverage}[case]()
