"""Restores everything, and may then spoil a value. A comment marks each line that does."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

file, faults = Path(sys.argv[2], "last.pt"), sys.argv[4].split("+")
resumes = "--resume" in sys.argv
os.environ["RESUMES"] = str(resumes)


def restore():
    saved = torch.load(file)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    noise.set_state(saved["noise"])
    if "head" in faults:
        model[1].reset_parameters()  # head
    if "noise" in faults:
        noise.manual_seed(1)  # noise
    return saved["step"], saved["lowest"]


def word_of(row):
    """As hash() would, this may depend on the process, by no variable."""
    return row * (5 if "words" in faults and os.environ["RESUMES"] == "True" else 3) % 32


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.05)
noise = torch.Generator().manual_seed(1)
start, best = restore() if resumes else (0, 1e9)
if "best" in faults:
    best = 1e9  # best
for step in range(start, 9):
    rows = torch.randperm(32, generator=torch.Generator().manual_seed(step))[:8]
    words = torch.tensor([word_of(row) for row in rows.tolist()])
    optimizer.zero_grad()
    loss = (model(words) - torch.randn(8, 1, generator=noise)).square().mean()
    loss.backward()
    optimizer.step()
    if loss.item() < best:
        best = loss.item()
        if step > 6:
            torch.save(model.state_dict(), file.with_name("best.pt"))
    if step == 3:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(states | {"noise": noise.get_state(), "step": step + 1, "lowest": best}, file)
