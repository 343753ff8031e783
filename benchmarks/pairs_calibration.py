"""Do the intervals of `measure what-if` cover, and how often is a verdict wrong?

Small networks are trained in many data orders at once, so each change's true effect is known. Each
trial then takes a few of those orders, and stops as the command does.

    python benchmarks/pairs_calibration.py
"""

import math
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy, mse_loss

from trainmem.measure.lasting.run import readings
from trainmem.stats.excess import PARTS
from trainmem.stats.pairs import MOST_ORDERS, Chance

BATCH, WIDTH, INPUTS, OUTPUTS, HELD_OUT = 16, 24, 10, 4, 1024
CHANGES = {"none": {}, "reset": {"reset": True}, "lr*0.5": {"lr": 0.5}, "lr*3": {"lr": 3}}
CHANGES |= {"beta2=0.9": {"beta2": 0.9}}


def task(kind, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows + HELD_OUT, INPUTS, generator=generator)
    first, second = (torch.randn(n, m, generator=generator) for n, m in ((INPUTS, 8), (8, OUTPUTS)))
    y = (x @ first / 2).tanh() @ second + torch.randn(len(x), OUTPUTS, generator=generator)
    return x, y.argmax(1) if kind == "classes" else y


def losses(weights, x, y):
    """By order and row."""
    outputs = (x @ weights[0]).tanh() @ weights[1]
    if y.is_floating_point():
        return mse_loss(outputs, y.expand_as(outputs), reduction="none").mean(-1)
    return cross_entropy(outputs.transpose(1, 2), y.expand(len(outputs), -1), reduction="none")


def runs(kind, decays, change, orders, updates, seed=0):
    """Each order's table of readings. All share their first quarter, and branch there."""
    at = updates // 3
    x, y = task(kind, (at + updates) * BATCH, seed)
    generator = torch.Generator().manual_seed(seed)
    shapes = ((INPUTS, WIDTH), (WIDTH, OUTPUTS))
    weights = [(torch.randn(s, generator=generator) / 4).repeat(orders, 1, 1) for s in shapes]
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights])
    later = at + torch.rand(orders, updates, generator=generator).argsort(1)
    batches = torch.cat([torch.arange(at).expand(orders, -1), later], 1)
    tables, group = [], optimizer.param_groups[0]
    for step in range(at + updates):
        if step == at:
            group["betas"] = (0.9, change.get("beta2", 0.999))
            if change.get("reset"):
                optimizer.state.clear()
        schedule = (1 + math.cos(math.pi * step / (at + updates))) / 2 if decays else 0.5
        group["lr"] = 0.02 * schedule * (change.get("lr", 1) if step >= at else 1)
        rows = batches[:, step, None] * BATCH + torch.arange(BATCH)
        losses(weights, x[rows], y[rows]).mean(1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 - at in readings(updates):
            with torch.no_grad():
                held = losses(weights, x[-HELD_OUT:], y[-HELD_OUT:]).view(orders, -1, PARTS).mean(1)
            tables.append(torch.cat([held.mean(1, True), held], 1))
    return torch.stack(tables, 1).double().numpy()


def trial(unchanged, changed, margin, rng):
    """Whether the interval covers, the verdict, the margin, and how many orders it took."""
    chosen = rng.choice(len(changed), MOST_ORDERS, replace=False)
    for count in range(1, MOST_ORDERS + 1):
        chance = Chance(list(unchanged[chosen[: max(2, count)]]), margin, probe_is_a_sample=False)
        seen = list(changed[chosen[:count]])
        if not chance.wants_another(seen):
            break
    _, low, high = (ends[-1] for ends in chance.interval(seen))
    return low, high, chance.effect(seen), chance.margin, count


def calibration(unchanged, changed, trials, seed=0):
    """Under the default margin, and under one at which a wrong verdict is likeliest."""
    rng = np.random.default_rng(seed)
    truth = (changed - unchanged)[:, -1, 0].mean()
    margins = {"default": None, "just below": 0.99 * abs(truth), "just above": 1.01 * abs(truth)}
    for name, given in margins.items():
        done = [trial(unchanged, changed, given, rng) for _ in range(trials)]
        low, high, effect, margin, count = map(np.array, zip(*done, strict=True))
        wrong = (effect == "harmless") & (abs(truth) > margin)
        wrong |= ((effect == "helpful") & (truth > -margin)) | (
            (effect == "harmful") & (truth < margin)
        )
        covers = (low <= truth) & (truth <= high)
        figures = {"covers": covers, "wrong": wrong, "open": effect == "unclear", "orders": count}
        yield {"margin": name, "truth": truth, **{n: v.mean() for n, v in figures.items()}}


def main():
    rows = []
    for kind, decays in product(("classes", "values"), (True, False)):
        tables = {name: runs(kind, decays, change, 100, 300) for name, change in CHANGES.items()}
        for name in list(CHANGES)[1:]:
            where = {"task": kind, "decays": decays, "change": name}
            rows += [where | row for row in calibration(tables["none"], tables[name], 300)]
    table = pd.DataFrame(rows)
    print(table[table["margin"] == "default"].round(3).to_string(index=False))
    print(table.groupby("margin")[["covers", "wrong"]].agg(["min", "mean", "max"]).round(3))


if __name__ == "__main__":
    main()
