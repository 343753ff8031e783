"""Forked ranks with a global batch of 12. The resume takes --layout RANKS MICRO_BATCH."""

import os
import sys
import tempfile
from pathlib import Path

import loopback  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

out, faults, resume = Path(sys.argv[2]), sys.argv[4].split("+"), "--resume" in sys.argv
ranks, micro = map(int, sys.argv[-2:]) if "--layout" in sys.argv else (2, 3)
store = Path(tempfile.gettempdir(), f"store-{os.getpid()}-{os.urandom(4).hex()}")


def train(rank):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    rows, dropout = torch.randn(400, 4), nn.Dropout(0.2 if "dropout" in faults else 0.0)
    net = nn.Sequential(nn.Linear(4, 8), dropout, nn.Tanh(), nn.Linear(8, 2))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    passes, done, taken = 2 if "batch" in faults else 12 // (ranks * micro), 0, 0
    torch.manual_seed(rank)
    if resume:
        saved = torch.load(out / "last.pt")
        net.load_state_dict(saved["model"])
        schedule.load_state_dict(saved["schedule"])
        optimizer.load_state_dict(saved["optimizer"])
        done, taken = 4, 24 * ranks if "cursor" in faults else 48
        if "moments" in faults:
            optimizer.state.clear()
        torch.manual_seed(100 + (0 if "alike" in faults else rank))
    for update in range(done + 1, 9):
        for _ in range(passes):
            x = rows[taken : taken + ranks * micro][rank::ranks]
            ((model(x) - x[:, :2]).square().mean() / passes).backward()
            taken += ranks * micro
        optimizer.step()
        optimizer.zero_grad()
        for _ in range(ranks if "ticks" in faults else 1):
            schedule.step()
        if update == 4 and not rank:
            parts = {"model": net, "optimizer": optimizer, "schedule": schedule}
            torch.save({name: part.state_dict() for name, part in parts.items()}, out / "last.pt")
    dist.barrier()


torch.multiprocessing.start_processes(train, nprocs=ranks, start_method="fork")
