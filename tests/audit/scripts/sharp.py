"""Optimizer subclasses, an early save, a log thread, and a resume with a loop of its own."""

import os
import sys
import threading
from collections import defaultdict

import torch
from torch import nn

folder = sys.argv[sys.argv.index("--out") + 1]
faults = sys.argv[sys.argv.index("--fault") + 1].split("+")
path = f"{folder}/model.pth"


class Slow(torch.optim.Optimizer):
    """As many wrappers do, it skips the base class's constructor."""

    def __init__(self, base):
        self.base, self.param_groups, self.defaults = base, base.param_groups, base.defaults
        self.state, self.count = defaultdict(dict), 0

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 4 == 0 else ():
            slow = self.state[p].setdefault("slow", p.detach().clone())
            p.data.copy_(slow.lerp_(p.data, 0.5))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    return model, Slow(torch.optim.Adagrad(model.parameters(), lr=0.1))


def batch(step):
    x = torch.randn(7, 3, generator=torch.Generator().manual_seed(step))
    return x, x.prod(1, keepdim=True)


def save(model, optimizer, step):
    slow = [optimizer.state.get(p) for p in model.parameters()]
    torch.save([model.state_dict(), optimizer.base.state_dict(), slow, optimizer.count, step], path)


def write_log():
    os.makedirs(folder, exist_ok=True)  # noqa: PTH103
    with open(f"{folder}/events.0", "ab") as file:  # noqa: PTH123
        file.write(b"a step\n")


def train():
    model, optimizer = build()
    save(model, optimizer, 0)
    for step in range(16):
        x, y = batch(step)
        loss = (model(x) - y).abs().mean()
        if step == 6 and "within" in faults:
            save(model, optimizer, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        (thread := threading.Thread(target=write_log)).start()
        thread.join()
        if step == 5 and "within" not in faults:
            save(model, optimizer, step + 1)


def resume():
    net, opt = build()
    weights, base, slow, count, start = torch.load(path)
    net.load_state_dict(weights)
    if "base" not in faults:
        opt.base.load_state_dict(base)
    opt.param_groups, opt.count = opt.base.param_groups, count * ("count" not in faults)
    if "slow" not in faults:
        opt.state.update(zip(net.parameters(), slow, strict=True))
    for step in range(start, 16):
        x, y = batch(step)
        opt.zero_grad()
        (net(x) - y).abs().mean().backward()
        opt.step()


resume() if "--resume" in sys.argv else train()
