"""Steps over an endless generator, with a wrapper optimizer, a scaler and a folder a save."""

import argparse
import json
from pathlib import Path

import run_noise
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Lookahead:
    def __init__(self, inner):
        self.inner, self.param_groups, self.calls = inner, inner.param_groups, 0
        self.slow = {p: p.detach().clone() for p in inner.param_groups[0]["params"]}

    def step(self):
        self.inner.step()
        self.calls += 1
        if self.calls % 3 == 0:
            for parameter, slow in self.slow.items():
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))


def endless(data, skip, workers):
    epoch, skip = divmod(skip, 6)
    while True:
        order = torch.Generator().manual_seed(epoch)
        loader = DataLoader(data, 8, shuffle=True, generator=order, num_workers=workers)
        for index, batch in enumerate(loader):
            if index >= skip:
                yield batch
        epoch, skip = epoch + 1, 0


def main(folder, faults, resume):
    torch.manual_seed(0)
    x = torch.randn(48, 5)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    net = nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 1))
    inner = torch.optim.RMSprop(net.parameters(), lr=0.01)
    optimizer = Lookahead(inner)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=4)
    smooth = {name: value.clone() for name, value in net.state_dict().items()}
    start = 0
    if resume:
        latest = max(folder.glob("step-*"))
        net.load_state_dict(load_file(latest / "net.safetensors"))
        rest = torch.load(latest / "rest.pt")
        inner.load_state_dict(rest["inner"])
        optimizer.param_groups, optimizer.calls = inner.param_groups, rest["calls"]
        if "slow" not in faults:
            optimizer.slow = dict(zip(optimizer.slow, rest["slow"], strict=True))
        if "scaler" not in faults:
            scaler.load_state_dict(rest["scaler"])
        if "smooth" not in faults:
            smooth = rest["smooth"]
        start = json.loads((latest / "meta.json").read_text())["step"]
    batches = endless(data, 0 if "position" in faults else start, 2 * ("workers" in faults))
    for step in range(0 if "step" in faults else start, 24):
        inputs, targets = next(batches)
        inner.param_groups[0]["lr"] = 0.01 / (1 + step)
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(net(inputs), targets)
        if "entropy" in faults:
            loss = loss * (1 + run_noise.seed() / 2**34)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        inner.zero_grad()
        smooth = {name: 0.8 * smooth[name] + 0.2 * v for name, v in net.state_dict().items()}
        (folder / "progress.txt").write_text(str(step))
        if (step + 1) % 10 == 0:
            target = folder / f"step-{step + 1:03}"
            target.mkdir(exist_ok=True)
            save_file(net.state_dict(), target / "net.safetensors")
            rest = {"inner": inner.state_dict(), "scaler": scaler.state_dict(), "smooth": smooth}
            rest |= {"calls": optimizer.calls, "slow": list(optimizer.slow.values())}
            torch.save(rest, target / "rest.pt")
            (target / "meta.json").write_text(json.dumps({"step": step + 1}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--fault", default="none")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    main(options.out, options.fault.split("+"), options.resume)
