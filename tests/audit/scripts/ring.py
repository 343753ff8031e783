"""A ring of rows whose pointer is in no checkpoint, and is right at the first save."""

import sys
from pathlib import Path

import torch

file, size = Path(sys.argv[2], "last.pt"), 10
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
ring, filled, pointer, done = torch.zeros(size, 3), 0, 0, 0
if "--resume" in sys.argv:
    weights, ring, filled, done = torch.load(file)
    model.load_state_dict(weights)
    pointer = filled % size
for update in range(done + 1, 21):
    ring[pointer] = update / 20
    pointer, filled = (pointer + 1) % size, min(filled + 1, size)
    (model(ring) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if update in (4, 14, 16):
        torch.save((model.state_dict(), ring, filled, update), file)
