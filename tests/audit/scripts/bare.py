"""No module at all: plain tensors, a closure and NumPy batches. It resumes if it finds a file."""

import sys
from pathlib import Path

import numpy as np
import torch

path = Path(sys.argv[sys.argv.index("--out") + 1], "fit.pt")
faults = sys.argv[sys.argv.index("--fault") + 1].split("+")
rng = np.random.default_rng(0)
table = rng.normal(size=(64, 4))
slope, offset = torch.zeros(3, requires_grad=True), torch.zeros(1, requires_grad=True)
optimizer = torch.optim.LBFGS([slope, offset], lr=0.1, max_iter=2)
done = 0
if path.exists():
    saved = torch.load(path)
    done, slope.data = saved["done"], saved["slope"]
    if "offset" not in faults:
        offset.data = saved["offset"]
    if "history" not in faults:
        optimizer.load_state_dict(saved["optimizer"])
    if "rng" not in faults:
        rng.bit_generator.state = saved["rng"]


def closure():
    optimizer.zero_grad()
    loss = (rows[:, :3] @ slope + offset - rows[:, 3]).square().mean()
    loss.backward()
    return loss


while done < 10:
    rows = torch.tensor(table[rng.choice(64, 32)], dtype=torch.float32)
    optimizer.step(closure)
    done += 1
    if done == 4:
        saved = {"done": done, "slope": slope.data, "offset": offset.data}
        torch.save(
            saved | {"optimizer": optimizer.state_dict(), "rng": rng.bit_generator.state}, path
        )
