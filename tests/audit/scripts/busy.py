"""Much harmless bookkeeping, an unseeded generator for logs, and a save in mid-epoch."""

import argparse
import dataclasses
import logging
import random
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    count: int = 0


class Smoothed:
    __slots__ = ("copies", "n")

    def __init__(self, model):
        self.copies, self.n = [p.detach().clone() for p in model.parameters()], 0

    @torch.no_grad()
    def update(self, model):
        self.n += 1
        for copy, parameter in zip(self.copies, model.parameters(), strict=True):
            copy += (parameter - copy) / (self.n + 1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(4, 6), nn.Linear(6, 2)
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, x, hidden):
        self.centre.lerp_(x.mean(0), 0.1)
        hidden = self.cell(x - self.centre, hidden)
        return self.out(hidden), hidden


def run(args, faults):
    logging.basicConfig(filename=args.out / "log.txt", level=logging.INFO)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 4), torch.randint(2, (48,)))
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    loader = DataLoader(data, 8, sampler=sampler, num_workers=2 * ("workers" in faults))
    model = Encoder()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    smoothed, hidden = Smoothed(model), torch.zeros(8, 6)
    meters = {name: Meter() for name in ("loss", "accuracy", "time")}
    state = {"examples": 0, "logs": 0, "step": 0, "warmed": 0}
    if args.resume:
        saved = torch.load(args.out / "ck.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        smoothed.copies, state["step"] = saved["copies"], saved["step"]
        smoothed.n = 0 if "n" in faults else saved["n"]
        state["warmed"] = 0 if "warmed" in faults else saved["warmed"]
        hidden = hidden if "hidden" in faults else saved["hidden"]
        model.centre = model.centre if "centre" in faults else saved["centre"]
        if "plateau" not in faults:
            plateau.load_state_dict(saved["plateau"])
    first_epoch, skip = divmod(state["step"], 6)
    for epoch in range(first_epoch, 4):
        sampler.set_epoch(epoch)
        for index, batch in enumerate(loader):
            if epoch == first_epoch and index < skip and "restart" not in faults:
                continue
            began = time.perf_counter()
            state["warmed"] += 1
            optimizer.param_groups[0]["weight_decay"] = state["warmed"] / 1000
            logits, hidden = model(batch[0], hidden.detach())
            loss = nn.functional.cross_entropy(logits, batch[1])
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()
            smoothed.update(model)
            right = (logits.argmax(1) == batch[1]).sum().item()
            for name, value in (
                ("loss", loss.item()),
                ("accuracy", right),
                ("time", time.perf_counter() - began),
            ):
                meters[name].total += value
                meters[name].count += 1
            state["step"] += 1
            state["examples"] += 8
            state["logs"] += 1
            logging.info("%s %s", random.random(), meters)
            if state["step"] == 9:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **state}
                saved |= {"copies": smoothed.copies, "n": smoothed.n, "hidden": hidden.detach()}
                saved |= {"plateau": plateau.state_dict(), "centre": model.centre}
                torch.save(saved, args.out / "ck.pt")
        plateau.step(loss.item())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--fault", default="none")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    run(options, options.fault.split("+"))
