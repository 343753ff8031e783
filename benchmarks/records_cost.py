"""What the recorder adds to a ResNet-18 step, and the memory that a diff of large files takes.

python benchmarks/records_cost.py      (Linux; needs 4 GB of temporary disk)
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

import trainmem as tm


def recorder_share(folder, optimizer_type, batch, side):
    model = resnet18(num_classes=100)
    options = {"momentum": 0.9} if optimizer_type is torch.optim.SGD else {}
    optimizer = optimizer_type(model.parameters(), lr=0.001, **options)
    recorder = tm.Recorder(folder, model, optimizer)
    x, y = torch.randn(batch, 3, side, side), torch.randint(100, (batch,))
    shares = []
    for step in range(1, 9):
        began = time.perf_counter()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        stepped = time.perf_counter()
        recorder.log(step, (x, y))
        shares.append((time.perf_counter() - stepped) / (stepped - began))
    share = statistics.median(shares[2:])
    print(f"Recorder, {optimizer_type.__name__}, {batch} images of {side}x{side}: +{share:.1%}")


def diff_memory(folder, save, name):
    """The peak of the whole command's anonymous memory, which leaves out mapped files."""
    paths = [folder / side for side in "ab"]
    for path in paths:
        save({"large": torch.rand(2**27), **{f"w{i}": torch.rand(2**22) for i in range(32)}}, path)
    command = [sys.executable, "-m", "trainmem", "diff", *paths]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.005)
    assert process.returncode == 1
    print(f"Diff of two {name} files of 1 GiB: {peak / 1e6:.0f} MB beyond the mapped files")


with tempfile.TemporaryDirectory() as scratch:
    for optimizer, batch, side in (
        (torch.optim.SGD, 128, 32),
        (torch.optim.AdamW, 128, 32),
        (torch.optim.SGD, 32, 32),
    ):
        recorder_share(Path(scratch, "record"), optimizer, batch, side)
    diff_memory(Path(scratch), torch.save, "torch")
    diff_memory(Path(scratch), save_file, "safetensors")
