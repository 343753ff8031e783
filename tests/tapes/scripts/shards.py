"""Rows from three shards, one after the other. An argument is the size of a shuffle buffer."""

import random
import sys

import torch
from torch import nn

torch.manual_seed(0)
centres = torch.randn(3, 8)
labels, test_labels = torch.arange(3).repeat_interleave(320), torch.arange(3000) % 3
x, test_x = (centres[y] + 1.5 * torch.randn(len(y), 8) for y in (labels, test_labels))
model = nn.Linear(8, 3)
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, 120)


def shuffled(rows, size):
    held, rng = [], random.Random(0)
    for row in rows:
        held.append(row)
        if len(held) >= size:
            yield held.pop(rng.randrange(len(held)))
    yield from rng.sample(held, len(held))


for rows in torch.tensor(list(shuffled(range(960), int(sys.argv[1])))).split(8):
    nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
final = nn.functional.cross_entropy(model(test_x), test_labels).item()
