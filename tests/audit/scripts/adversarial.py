"""A GAN with two optimizers, which saves in the middle of an epoch with pickle."""

import pickle
import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

path = Path(sys.argv[sys.argv.index("--out") + 1], "gan.pkl")
faults = sys.argv[sys.argv.index("--fault") + 1].split("+")


def train():
    torch.manual_seed(1)
    flips = random.Random(1)
    loader = DataLoader(torch.randn(32, 3) + 2, batch_size=4, shuffle="shuffle" in faults)
    parts = {"maker": nn.Linear(2, 3), "judge": nn.Linear(3, 1)}
    parts |= {f"{name}_opt": torch.optim.Adam(parts[name].parameters()) for name in tuple(parts)}
    parts["decay"] = torch.optim.lr_scheduler.ExponentialLR(parts["maker_opt"], 0.5)
    progress = {"epoch": 0, "done": 0}
    if "--resume" in sys.argv:
        saved = pickle.loads(path.read_bytes())
        for name in parts.keys() - faults:
            parts[name].load_state_dict(saved[name])
        progress = saved["progress"]
        torch.set_rng_state(saved["torch"])
        if "flips" not in faults:
            flips.setstate(saved["flips"])
    for epoch in range(progress["epoch"], 3):
        with torch.random.fork_rng(enabled="seed-draw" not in faults):
            torch.manual_seed(epoch) if "seed-draw" not in faults else None
            batches = iter(loader)
            first = next(batches)
        for index, real in enumerate([first, *batches] if "restart" not in faults else loader):
            if "restart" not in faults and epoch * 8 + index < progress["done"]:
                continue
            fake = parts["maker"](torch.randn(4, 2))
            gap = parts["judge"](fake.detach()) - parts["judge"](real)
            parts["judge_opt"].zero_grad()
            (gap.tanh().mean() * flips.uniform(0.5, 1)).backward()
            parts["judge_opt"].step()
            parts["maker_opt"].zero_grad()
            (-parts["judge"](fake).mean()).backward()
            parts["maker_opt"].step()
            progress = {"epoch": epoch, "done": progress["done"] + 1}
            if progress["done"] == 11:
                saved = {name: part.state_dict() for name, part in parts.items()}
                saved |= {"torch": torch.get_rng_state(), "flips": flips.getstate()}
                path.write_bytes(pickle.dumps({**saved, "progress": progress}))
        parts["decay"].step()


train()
