"""Loads that make several values differ by one fault, or that only look like a bad save."""

import sys

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, StepLR

path, fault, resume = f"{sys.argv[2]}/last.pt", sys.argv[4], "--resume" in sys.argv


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.8))


class WarmUp(LRScheduler):
    """Its state_dict holds the scheduler that follows it, whole."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * min(1, (self.last_epoch + 1) / 3) for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 3 else self.then.step()


def flipped(state):
    return {name: value.flip(0) if value.ndim == 2 else value for name, value in state.items()}


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
parameters = list(model.parameters())
if resume and fault == "order":
    parameters[0], parameters[-1] = parameters[-1], parameters[0]
inner = torch.optim.Adam(parameters, 0.05)
optimizer = Lookahead(inner) if fault == "order" else inner
warm_up = WarmUp(inner, StepLR(inner, 2, 0.5)) if fault == "scheduler" else None
start = 0
if resume:
    saved = torch.load(path, weights_only=False)
    model.load_state_dict(flipped(saved["model"]) if fault == "layout" else saved["model"])
    average.load_state_dict(saved["average"])
    optimizer.load_state_dict(saved["optimizer"])
    inner.load_state_dict(saved["inner"])
    optimizer.param_groups, start = inner.param_groups, saved["step"]
    if warm_up:
        warm_up.load_state_dict(saved["warm_up"])
for step in range(start, 14):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    model.zero_grad()
    (model(x) - x).square().mean().backward()
    optimizer.step()
    average.update_parameters(model)
    if warm_up:
        warm_up.step()
    if step == 5:
        saved = {"model": model.state_dict(), "average": average.state_dict(), "step": step + 1}
        saved |= {"optimizer": optimizer.state_dict(), "warm_up": warm_up and warm_up.state_dict()}
        if fault == "layout":
            saved["model"] = flipped(saved["model"])
            slots = saved["optimizer"]["state"]
            saved["optimizer"]["state"] = {at: flipped(state) for at, state in slots.items()}
        if fault == "average":
            halves = average.module.state_dict().items()
            saved["model"] = {n: v.half() if v.is_floating_point() else v for n, v in halves}
        saved["inner"] = inner.state_dict() if fault == "order" else saved["optimizer"]
        torch.save(saved, path)
