"""A class-based trainer: epochs over a shuffling DataLoader, a save after each, and validation."""

import argparse
import copy
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(6), int(self.x[index, 0] > 0)


class Trainer:
    def __init__(self, folder, faults):
        self.folder, self.faults = folder, faults
        torch.manual_seed(3)
        np.random.seed(3)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 2))
        self.twin = copy.deepcopy(self.net).requires_grad_(False)
        self.criterion = nn.CrossEntropyLoss()
        self.opt = torch.optim.SGD(self.net.parameters(), lr=0.1, momentum=0.9)
        self.decay = torch.optim.lr_scheduler.StepLR(self.opt, 2, 0.5)
        workers = 2 if "workers" in faults else 0
        self.loader = DataLoader(Noisy(40), batch_size=8, shuffle=True, num_workers=workers)
        self.held_out = DataLoader(Noisy(16), batch_size=8)
        self.seen, self.first_epoch, self.logged = 0, 0, 0
        self.best, self.best_weights, self.history, self.began = np.inf, None, [], time.time()

    def one_epoch(self):
        if "mode" not in self.faults:
            self.net.train()
        for x, y in self.loader:
            self.seen += 1
            self.logged += 1
            self.opt.param_groups[0]["momentum"] = min(0.9, 0.5 + 0.02 * self.seen)
            loss = self.criterion(self.net(x * np.random.uniform(0.9, 1.1)), y)
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
            for slow, fast in zip(self.twin.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)
            self.history.append(loss.item())

    def validate(self):
        self.net.eval()
        # With gradients on, as in many scripts.
        loss = sum(self.criterion(self.net(x), y).item() for x, y in self.held_out)
        if loss < self.best:
            self.best, self.best_weights = loss, copy.deepcopy(self.net.state_dict())
            if "best" in self.faults:
                torch.save(self.best_weights, self.folder / "best.pt")

    def save(self, epoch):
        if "draws" in self.faults:
            self.tag = torch.randint(10**6, ()).item()
        state = {name: getattr(self, name).state_dict() for name in ("net", "twin", "opt", "decay")}
        state |= {
            "epoch": epoch,
            "seen": self.seen,
            "best": self.best,
            "torch": torch.get_rng_state(),
        }
        if "twice" in self.faults:
            state["seen"] = self.logged  # right only in a run that was never resumed
        torch.save({**state, "numpy": np.random.get_state()}, self.folder / "draft")
        os.replace(self.folder / "draft", self.folder / "last.pt")  # noqa: PTH105

    def load(self):
        state = torch.load(self.folder / "last.pt", weights_only=False)
        for name in {"net", "twin", "opt", "decay"} - self.faults:
            getattr(self, name).load_state_dict(state[name])
        self.best = state["best"]
        self.first_epoch = state["epoch"] + ("epoch" not in self.faults)
        self.seen = 0 if "seen" in self.faults else state["seen"]
        if "frozen" in self.faults:
            self.net[0].bias.requires_grad = False
        if "torch" not in self.faults:
            torch.set_rng_state(state["torch"])
        if "numpy" not in self.faults:
            np.random.set_state(state["numpy"])

    def fit(self):
        for epoch in range(self.first_epoch, 4):
            self.one_epoch()
            if "early" not in self.faults:
                self.decay.step()
            self.validate()
            if epoch or "best" not in self.faults:
                self.save(epoch)
            if "early" in self.faults:
                self.decay.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--fault", default="none")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    trainer = Trainer(options.out, set(options.fault.split("+")))
    if options.resume:
        trainer.load()
    trainer.fit()
    print(sum(p.double().sum().item() for p in trainer.net.parameters()).hex())
