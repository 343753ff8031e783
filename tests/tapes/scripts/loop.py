"""A plain loop with accumulation and evaluation. Words on the command line turn features on."""

import contextlib
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

words = sys.argv[1:]
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if "unseeded" not in words:
    torch.manual_seed(0)
model = net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
if ranks > 1:
    runpy.run_path(Path(__file__).parents[2] / "audit" / "scripts" / "loopback.py")
    dist.init_process_group("gloo")
if "ddp" in words:
    model = nn.parallel.DistributedDataParallel(net)
if "fsdp" in words:
    from torch.distributed.fsdp import fully_shard

    for part in (net[0], net):
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
if "clock" in words:
    torch.manual_seed(time.time_ns())
out = Path(os.environ.get("OUT", "."))
if "resume" in words:
    weights, moments = torch.load(out / "start.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
weight = 1.0

for update in range(1, 13 if "short" in words else 1000):
    for last in (False, True):
        x = torch.randn(16, 6).chunk(ranks)[rank]
        if "fsdp" in words:
            model.set_requires_gradient_sync(last)
        with model.no_sync() if "ddp" in words and not last else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
            (weight * loss / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if update % 3 == 0 and ("fsdp" in words or not rank):
        with torch.no_grad():
            print(net(torch.ones(2, 6)).sum().item())
    optimizer.zero_grad()
    shown = loss.detach().clone()
    if ranks > 1:
        dist.all_reduce(shown)
    net.last_loss = shown.item()
    if "feedback" in words and rank == ranks - 1:
        weight = 1 / loss.item()
    if "crash" in words and update == 6 and rank == ranks - 1:
        raise RuntimeError("the data is gone")
    if "save" in words:
        (out / "saves").mkdir(exist_ok=True)
        torch.save(model.state_dict(), out / "saves" / f"{update}.pt")
