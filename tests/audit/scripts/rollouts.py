"""Makes its batches four at a time, and saves in the middle of such a block."""

import sys
from types import SimpleNamespace

import torch

path = f"{sys.argv[2]}/last.pt"
torch.manual_seed(0)
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
feed, start = SimpleNamespace(block=None, used=0), 0
if "--resume" in sys.argv:
    weights, rng, start = torch.load(path)
    model.load_state_dict(weights)
    torch.set_rng_state(rng)


def sample():
    if "targets" in sys.argv:
        return torch.randn(4, 5, 3)
    return model(torch.randn(4, 5, 3))


def next_batch(step):
    if feed.block is None:
        feed.used = step
    if feed.block is None or feed.used % 4 == 0:
        feed.block = [{"x": x} for x in sample().detach()]
    feed.used += 1
    return feed.block[(feed.used - 1) % 4]["x"]


for step in range(start, 12):
    x = next_batch(step)
    optimizer.zero_grad()
    inputs, targets = (torch.ones(5, 3), x) if "targets" in sys.argv else (x, 1)
    (model(inputs) - targets).square().mean().backward()
    optimizer.step()
    if step == 5:
        torch.save([model.state_dict(), torch.get_rng_state(), step + 1], path)
