"""The wall time of a watched training run, over that of the same run unwatched.

python benchmarks/audit_overhead.py [--seconds 30]

The watched run is the audit's reference, which does the most: it copies the checkpoint, takes a
snapshot, and keeps weights for the damage. It saves early, so nearly every update is compared.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def train(name, updates, folder):
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "resnet18":
        from torchvision.models import resnet18

        model, shape = resnet18(num_classes=10), (32, 3, 32, 32)
    else:
        width, batch = {"mlp-512": (512, 128), "mlp-32": (32, 16)}[name]
        layers = [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        model, shape = nn.Sequential(*layers, nn.Linear(width, 10)), (batch, width)
    optimizer = torch.optim.AdamW(model.parameters())
    began = time.perf_counter()
    for update in range(1, updates + 1):
        loss = nn.functional.cross_entropy(model(torch.randn(shape)), torch.randint(10, shape[:1]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if update == 2:
            torch.save([model.state_dict(), optimizer.state_dict()], Path(folder, "last.pt"))
    print((time.perf_counter() - began) / updates)


def compare(name, trial_updates, seconds):
    from trainmem.audit.commands import Command
    from trainmem.audit.launcher import Launcher

    def words(updates, folder):
        return [sys.executable, __file__, "--train", name, str(updates), folder]

    with tempfile.TemporaryDirectory() as folder:
        updates = int(seconds / float(subprocess.check_output(words(trial_updates, folder))))
        began = time.perf_counter()
        subprocess.check_output(words(updates, folder))
        plain = time.perf_counter() - began
        launcher = Launcher(Path(folder).resolve(), ".", 600, {}, lambda text: None)
        began = time.perf_counter()
        run = launcher.run("watched", Command.parse("train", words(updates, "{dir}")), None)
        watched = time.perf_counter() - began
    assert len(run.rows) == updates - 2, run.output
    print(f"{name}: {updates} updates, {plain:.1f} s plain, watched {watched / plain:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train[0], int(options.train[1]), options.train[2])
    else:
        for model, trial in (("resnet18", 6), ("mlp-512", 200), ("mlp-32", 2000)):
            compare(model, trial, options.seconds)
