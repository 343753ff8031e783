"""Trains on the simulated device, and logs the most memory that it has held there."""

import runpy
import sys
from pathlib import Path

import run_noise
import torch
from torch import nn

simulated = runpy.run_path(str(Path(__file__).parents[2] / "devices/simulated.py"))
device, status = simulated["DEVICE"], simulated["status"]
file, faults = Path(sys.argv[2], "last.pt"), sys.argv[4].split("+")

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)
x, done = torch.randn(9, 2, 256), 0
if "--resume" in sys.argv:
    weights, moments, done = torch.load(file)
    model.load_state_dict(weights)
    if "lost" not in faults:
        optimizer.load_state_dict(moments)
for update in range(done + 1, 9):
    noise = 1 + 1e-8 * run_noise.urandom(1)[0] * ("noisy" in faults)
    (noise * model(x[update].to(device)).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if update == 3:
        state = [model.state_dict(), optimizer.state_dict(), update]
        on_cpu = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
        torch.save(on_cpu, file)
        del state
    print("peak", status.peak)
