"""Has a table that is too long to search, and a lost value that refuses to be put back."""

import sys
from types import SimpleNamespace

import torch


class Sealed(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


path = f"{sys.argv[2]}/last.pt"
torch.manual_seed(0)
table = [SimpleNamespace(row=row) for row in range(1000)]
counters = Sealed(seen=0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
start = 0
if "--resume" in sys.argv:
    start, weights = torch.load(path)
    model.load_state_dict(weights)
for step in range(start, 8):
    counters.update(seen=counters["seen"] + 1)
    optimizer.zero_grad()
    (model(torch.ones(2)) / counters["seen"]).square().sum().backward()
    optimizer.step()
    if step == 3:
        torch.save((step + 1, model.state_dict()), path)
