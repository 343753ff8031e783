"""Epochs over a shuffled loader, with warm-up passes in several places."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

file = Path(sys.argv[2], "last.pt")
words = sys.argv[4].split("+")
torch.manual_seed(0)
rows = TensorDataset(torch.randn(32, 4), torch.randint(3, (32,)))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if "wrapper" in words:  # as it was built, beside the copy that trains
    wrapped = copy.deepcopy(model).requires_grad_("--resume" not in sys.argv)
shuffler = torch.Generator().manual_seed(1) if "own shuffler" in words else None
loader = DataLoader(rows, 8, shuffle=True, generator=shuffler)


def backward(inputs, labels):
    nn.functional.cross_entropy(model(inputs), labels).backward()


def warm_up(steps=False):
    for _ in range(2):
        backward(*rows[:8])
        if steps:
            optimizer.step()
        if "keeps gradients" not in words:
            optimizer.zero_grad()


def train(first):
    for epoch in range(first, 3):
        for inputs, labels in loader:
            backward(inputs, labels)
            if "accumulates" in words:
                backward(-inputs, labels)
            if "freezes" in words and epoch == 1:
                model[0].requires_grad_(False)
            if "teaches" in words and epoch == 2:
                (model(inputs) - wrapped(inputs)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 0 or "freezes" in words:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            order = shuffler and shuffler.get_state()
            torch.save(
                parts | {"rng": torch.get_rng_state(), "order": order, "done": epoch + 1}, file
            )


def load():
    saved = torch.load(file)
    model.load_state_dict(saved["model"], assign="assigned" in words)
    if "optimizer" not in words:
        optimizer.load_state_dict(saved["optimizer"])
    if "wrapper" in words:
        wrapped.load_state_dict(saved["model"])
    if shuffler:
        shuffler.set_state(saved["order"])
    if "warm after" in words:
        warm_up()
    if "rng" not in words:
        torch.set_rng_state(saved["rng"])
    return saved["done"]


if "warm before" in words:
    warm_up("steps" in words)
train(load() if "--resume" in sys.argv else 0)
