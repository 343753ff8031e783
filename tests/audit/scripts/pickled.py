"""Pickles its data source whole. The resume skips a batch after a correct load."""

import pickle
import sys
from pathlib import Path

import torch


class Source:
    position = 0

    def __next__(self):
        self.position += 1
        return rows[self.position]


file = Path(sys.argv[2], "last.pkl")
torch.manual_seed(0)
rows, model, source, done = torch.randn(20, 4, 3), torch.nn.Linear(3, 1), Source(), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if "--resume" in sys.argv:
    with file.open("rb") as opened:
        saved = pickle.load(opened)
    model.load_state_dict(saved["model"])
    source, done = saved["source"], 3
    next(source)
for update in range(done + 1, 9):
    model(next(source)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if update == 3:
        file.write_bytes(pickle.dumps({"model": model.state_dict(), "source": source}))
