"""My data is sorted by class. How large must the shuffle buffer be, with and without momentum?

    python examples/shuffle_size.py --full

Without --full it tries two sizes on fewer repeats.
"""

import argparse
from functools import partial

import numpy as np
import torch
from sklearn.datasets import load_digits  # pip install scikit-learn
from torch import nn

import trainmem as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true")
parser.add_argument("--out", help="a folder for the results")
args = parser.parse_args()
ROWS, BATCH = 1200, 24 if args.full else 120
SIZES, REPEATS = ((30, 300, 600, 900, 1200), 64) if args.full else ((30, 1200), 2)

x, y = load_digits(return_X_y=True)
mixed = np.random.default_rng(0).permutation(len(y))
x, y = torch.tensor(x[mixed] / 16).float(), torch.tensor(y[mixed])
probe = [(x[ROWS:], y[ROWS:])]


def batches(order):
    return [(x[rows], y[rows]) for rows in torch.as_tensor(order).split(BATCH)]


def behind_a_buffer(size, rng):
    """One epoch, sorted by class. Each row that comes in takes the place of a random one."""
    incoming = np.lexsort((rng.random(ROWS), y[:ROWS].numpy()))
    held, order = incoming[:size].copy(), []
    for row, place in zip(incoming[size:], rng.integers(size, size=ROWS - size), strict=True):
        order.append(held[place])
        held[place] = row
    return batches([*order, *rng.permutation(held)])


def after_three_epochs(momentum):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    # The same effective step size, lr / (1 − momentum), so that only the memory differs.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2 * (1 - momentum), momentum=momentum)
    for inputs, labels in batches(range(ROWS)) * 3:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return tm.Learner(model, optimizer)


buffers, results = {size: partial(behind_a_buffer, size) for size in SIZES}, {}
for name, momentum in (("no momentum", 0.0), ("momentum 0.9", 0.9)):
    out = args.out and f"{args.out}/{momentum}"
    results[name] = tm.order_cost(
        after_three_epochs(momentum), buffers, probe, repeats=REPEATS, out=out
    )
    print(name, results[name], sep="\n", end="\n\n")
print(tm.compare(results).findings()[0].detail)
