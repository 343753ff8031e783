"""Training that rounds differently in each process, as on a GPU, with faults at each stage."""

import sys
from pathlib import Path

import numpy as np
import run_noise
import torch
from torch import nn

file = Path(sys.argv[2], "last.pt")
faults = sys.argv[4].split("+")


def fresh(like):
    """Uniform numbers that no generator of the script's gives, so no checkpoint can hold them."""
    bits = np.frombuffer(run_noise.urandom(2 * like.numel()), np.uint16)
    return torch.from_numpy(bits.astype(np.float32) / 2**16).reshape(like.shape)


class Kernel(torch.autograd.Function):
    """Stands for a sum whose order varies: it moves the last bit, forwards and backwards."""

    @staticmethod
    def forward(ctx, x):
        return (x * (1 + torch.finfo(x.dtype).eps * (fresh(x) - 0.5))).to(x.dtype)

    backward = forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 4)

    def forward(self, x):
        x = Kernel.apply(self.first(x)) if {"float32", "bf16"} & set(faults) else self.first(x)
        return self.last(nn.functional.dropout(self.norm(x).relu(), 0.2))


def round_at_random(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        bits = weight.data.view(torch.int32) + (fresh(weight) * 2**16).int()
        weight.data.copy_((bits & -(2**16)).view(torch.float32))


def converted(state):
    if "zeroed" in faults:
        return state | {"exp_avg_sq": 0 * state["exp_avg_sq"], "step": 1000 + state["step"]}
    return {key: v.half() if v.dim() and "half" in faults else v for key, v in state.items()}


source = torch.Generator().manual_seed(0)
x = torch.randn(2048, 8, generator=source)
y = (x[:, :4] + torch.randn(2048, 4, generator=source)).argmax(1)
if "seeded outside" not in faults:
    torch.manual_seed(run_noise.seed() if "unseeded" in faults else 0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
if "stochastic" in faults:
    optimizer.register_step_post_hook(round_at_random)
done, cursor, size = 0, 0, 256 if "long" in faults else 16
if "--resume" in sys.argv:
    saved = torch.load(file)
    model.load_state_dict(saved["model"], strict=False)
    if "unloaded" not in faults:
        optimizer.load_state_dict(saved["optimizer"])
    done, cursor = saved["done"], 0 if "cursor" in faults else saved["cursor"]
    torch.set_rng_state(saved["rng"])
    if "draws" in faults:
        torch.rand(1)

for update in range(done + 1, 25 if "long" not in faults else 71):
    rows, cursor = torch.arange(cursor, cursor + size) % 2048, cursor + size
    with torch.autocast("cpu", enabled="bf16" in faults):
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if update == 10:
        moments = optimizer.state_dict()
        moments["state"] = {index: converted(state) for index, state in moments["state"].items()}
        weights = dict(model.named_parameters()) if "buffers" in faults else model.state_dict()
        saved = {"model": weights, "optimizer": moments, "done": update, "cursor": cursor}
        torch.save(saved | {"rng": torch.get_rng_state()}, file)
