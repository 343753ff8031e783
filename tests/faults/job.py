"""One job with many kinds of state. `--fault NAME` spoils its load, and NAME+fixed does not."""

import argparse
import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

SAVE_AT, UPDATES = 6, 12


class Net(nn.Sequential):
    def __init__(self, uses_centre):
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        self.register_buffer("centre", torch.zeros(6), persistent=False)
        self.uses_centre = uses_centre

    def forward(self, x):
        if self.uses_centre:
            self.centre.lerp_(x.mean(0), 0.3)
        return super().forward(x * (1 + self.centre))


class Batches:
    def __init__(self, rows):
        self.rows = rows
        self.position = 0

    def __next__(self):
        self.position += 1
        return self.rows[8 * self.position : 8 * self.position + 8]


class Average:
    def __init__(self, model):
        self.weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self.updates = 0

    def update(self, model):
        self.updates += 1
        for name, weight in model.named_parameters():
            self.weights[name].lerp_(weight.detach(), 9 / (10 + self.updates))


class Job:
    def __init__(self, case):
        torch.manual_seed(0)
        self.case = case
        rows = torch.randn(200, 6)
        self.batches = iter(DataLoader(rows, 8)) if case == "loader" else Batches(rows)
        self.model = Net(case == "unsaved-buffer")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        schedulers = torch.optim.lr_scheduler
        self.schedule = schedulers.CosineAnnealingLR(self.optimizer, 20)
        if case == "exponential":
            self.schedule = schedulers.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=4, enabled=case != "assigned")
        self.average = Average(self.model)
        self.noise = torch.Generator().manual_seed(1)
        self.ramp = 0
        self.began, self.total = time.time(), 0.0  # a timer and a meter

    def update(self):
        x = next(self.batches)
        x = x + 0.1 * torch.randn(x.shape, generator=self.noise)
        self.ramp += 1
        loss = nn.functional.cross_entropy(self.model(x), x[:, :3].argmax(1)) * self.ramp / 10
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.average.update(self.model)
        self.total += loss.item()
        print(self.total, time.time() - self.began)

    def state(self):
        parts = ("model", "optimizer", "schedule", "scaler")
        return {name: getattr(self, name).state_dict() for name in parts} | {
            "centre": self.model.centre,
            "average": self.average.weights,
            "generator": torch.get_rng_state(),
            "own-generator": self.noise.get_state(),
        }

    def load(self, saved, fault):
        if fault == "buffers":
            saved["model"] = {name: saved["model"][name] for name in saved["average"]}
        if fault == "moments":
            saved["optimizer"]["state"] = {}
        self.model.load_state_dict(saved["model"], strict=False, assign=fault == "assigned")
        self.optimizer.load_state_dict(saved["optimizer"])
        self.model.train(fault != "eval-mode")
        steps = {
            "schedule": lambda: self.schedule.load_state_dict(saved["schedule"]),
            "scaler": lambda: self.scaler.load_state_dict(saved["scaler"]),
            "unsaved-buffer": lambda: self.model.centre.copy_(saved["centre"]),
            "average": lambda: self.average.weights.update(saved["average"]),
            "average-count": lambda: setattr(self.average, "updates", SAVE_AT),
            "counter": lambda: setattr(self, "ramp", SAVE_AT),
            "position": lambda: [next(self.batches) for _ in range(SAVE_AT)],
            "generator": lambda: torch.set_rng_state(saved["generator"]),
            "own-generator": lambda: self.noise.set_state(saved["own-generator"]),
        }
        left_out = {"loader": "position", "exponential": "schedule"}.get(fault, fault)
        for name, step in steps.items():
            if name != left_out:
                step()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--fault")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--until", type=int, default=UPDATES)
    args = parser.parse_args()
    case, _, is_fixed = args.fault.partition("+")
    job = Job(case)
    first = 1
    if args.resume:
        job.load(torch.load(args.out / "last.pt"), None if is_fixed else case)
        first = SAVE_AT + 1
    for update in range(first, args.until + 1):
        job.update()
        if update == SAVE_AT:
            torch.save(job.state(), args.out / "last.pt")


def become_one_of(commands):
    """Each watched run is a fork of this process, which saves the seconds of an import."""
    import torch._dynamo  # noqa: F401

    import trainmem
    import trainmem.watching.job

    gc.freeze()  # or each fork would copy all of torch's objects as it exits
    for words in commands:
        if not (child := os.fork()):
            sys.argv[1:] = words
            trainmem.watch(Path(words[1], "record"))
            return
        os.waitpid(child, 0)
    sys.exit()


if sys.argv[1] == "--watch":
    become_one_of(json.loads(sys.argv[2]))
main()
