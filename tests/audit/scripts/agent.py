"""Soft Q-learning on a corridor. Its state sits in dataclasses, closures and a ring buffer."""

import copy
import pickle
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import run_noise
import torch
from torch import nn


@dataclass
class Corridor:
    wind: random.Random = field(default_factory=lambda: random.Random(3))
    place: float = 0.0

    def move(self, action):
        self.place = float(np.clip(self.place + action - 1 + self.wind.gauss(0, 0.3), -4, 4))
        return -abs(self.place - 2)


@dataclass
class Ring:
    rows: np.ndarray = field(default_factory=lambda: np.zeros((12, 4), np.float32))
    head: int = 0

    def push(self, *row):
        self.rows[self.head] = row
        self.head = (self.head + 1) % len(self.rows)


def make_scaler():
    count, mean = 0, 0.0

    def centred(reward):
        nonlocal count, mean
        count += 1
        mean += (reward - mean) / count
        return reward - mean

    def swap(state=None):
        nonlocal count, mean
        count, mean = state or (count, mean)
        return count, mean

    return centred, swap


def run(file, faults, resume):
    torch.manual_seed(1)
    q = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 3))
    target, log_heat = copy.deepcopy(q).requires_grad_(False), torch.zeros(1, requires_grad=True)
    for_q, for_heat = torch.optim.Adam(q.parameters(), 0.01), torch.optim.Adam([log_heat], 0.05)
    world, memory, picks = Corridor(), Ring(), np.random.default_rng(5)
    centred, swap = make_scaler()
    if "noisy" in faults:
        jitter = torch.Generator().manual_seed(run_noise.seed())
        for weight in q.parameters():
            weight.register_hook(lambda g: g * (1 + 1e-6 * torch.randn(g.shape, generator=jitter)))
    start = 0
    if resume:
        saved = pickle.loads(file.read_bytes())
        q.load_state_dict(saved["q"])
        target.load_state_dict(saved["q" if "target" in faults else "target"])
        log_heat.data.copy_(saved["heat"])
        for_q.load_state_dict(saved["for_q"])
        if "heat" not in faults:
            for_heat.load_state_dict(saved["for_heat"])
        memory.rows[:], start, picks = saved["rows"], saved["tick"], saved["picks"]
        memory.head = 0 if "head" in faults else saved["head"]
        world = Corridor(place=saved["world"].place) if "wind" in faults else saved["world"]
        swap((1, saved["scale"][1]) if "count" in faults else saved["scale"])

    for tick in range(start + 1, 41):
        before, action = world.place, int(picks.integers(3))
        memory.push(before, action, centred(world.move(action)), world.place)
        if tick < 12:
            continue
        here, taken, reward, there = torch.from_numpy(memory.rows[picks.integers(12, size=6)]).T
        heat = log_heat.exp()
        goal = reward + 0.9 * (heat * (target(there[:, None]) / heat).logsumexp(1)).detach()
        values = q(here[:, None])
        for_q.zero_grad()
        (values.gather(1, taken.long()[:, None])[:, 0] - goal).square().mean().backward()
        for_q.step()
        entropy = torch.distributions.Categorical(logits=(values / heat).detach()).entropy()
        for_heat.zero_grad()
        (log_heat * (entropy.mean() - 0.5)).sum().backward()
        for_heat.step()
        if tick % 8 == 0:
            target.load_state_dict(q.state_dict())
        if tick == 21:
            parts = {"q": q, "target": target, "for_q": for_q, "for_heat": for_heat}
            saved = {name: part.state_dict() for name, part in parts.items()}
            saved |= {"heat": log_heat.detach(), "rows": memory.rows, "head": memory.head}
            saved |= {"tick": tick, "picks": picks, "world": world, "scale": swap()}
            file.write_bytes(pickle.dumps(saved))


run(Path(sys.argv[2], "agent.pkl"), sys.argv[4].split("+"), "--resume" in sys.argv)
