"""Trains on a counter inside a library's object, which it does not save."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

file, resume = Path(sys.argv[2], "last.pt"), "--resume" in sys.argv
torch.manual_seed(0)
model = nn.Embedding(99, 3)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
compression = PowerSGDState(None)
start = 0
if resume:
    weights, moments, start = torch.load(file)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(start, 9):
    tokens = torch.arange(8) + step
    compression.iter += 1
    (model(tokens) - compression.iter).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 3:
        torch.save([model.state_dict(), optimizer.state_dict(), step + 1], file)
