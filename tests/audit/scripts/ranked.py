"""Data-parallel training. Under a launcher it is one rank; alone it starts its own ranks."""

import argparse
import os
import signal
import time
from pathlib import Path

import loopback  # noqa: F401
import run_noise
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer


def build(faults):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 10), nn.Dropout(0.3), nn.Tanh(), nn.Linear(10, 2))
    if "fsdp" in faults:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if "zero" in faults:
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
    return model, torch.optim.Adam(model.parameters(), lr=0.05)


def sharded(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, f"rng{dist.get_rank()}": torch.get_rng_state()}


def save(out, model, optimizer, faults):
    if "fsdp" in faults:
        dcp.save(sharded(model, optimizer), checkpoint_id=out / "sharded")
        return
    own = getattr(optimizer, "optim", optimizer).state_dict()
    torch.save([model.state_dict(), own, torch.get_rng_state()], out / f"{dist.get_rank()}.pt")


def load(out, model, optimizer, faults):
    rank = dist.get_rank()
    if "fsdp" in faults:
        state = sharded(model, optimizer)
        wanted = {k: v for k, v in state.items() if k != "optimizer" or "moments" not in faults}
        dcp.load(wanted, checkpoint_id=out / "sharded")
        weights, moments, rng = state.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        weights, moments, rng = torch.load(out / f"{rank}.pt")
        model.load_state_dict(weights)
        if not (rank and "moments" in faults):
            getattr(optimizer, "optim", optimizer).load_state_dict(moments)
    torch.set_rng_state(torch.load(out / "0.pt")[2] if "rng" in faults else rng)


def trouble(faults):
    print("the last words of rank", dist.get_rank())
    if "raises" in faults:
        raise RuntimeError("a bad batch")
    if "killed" in faults:
        os.kill(os.getpid(), signal.SIGKILL)
    Path("hanging").touch()
    time.sleep(600)


def train(rank, ranks, options):
    faults, store = options.fault.split("+"), options.out / f"store-{options.resume}"
    launched = "RANK" in os.environ
    dist.init_process_group(
        "gloo", None if launched else f"file://{store}", rank=rank, world_size=ranks
    )
    model, optimizer = build(faults)
    if "noisy" in faults:
        model.module[0].weight.register_hook(lambda g: g * (1 + 1e-8 * run_noise.urandom(1)[0]))
    x = torch.randn(30, ranks, 8, 4)
    torch.manual_seed(10 + rank)
    if options.resume:
        load(options.out, model, optimizer, faults)
    for update in range(5 if options.resume else 1, 25 if "long" in faults else 11):
        batch = x[update, rank]
        (model(batch) - batch[:, :2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if update == 4:
            save(options.out, model, optimizer, faults)
        if update == 2 and rank == 1 and {"raises", "killed", "hangs"} & set(faults):
            trouble(faults)
    # The watcher must leave the number of collectives as it is.
    with Path(f"collectives-{rank}").open("a") as file:
        print(options.resume, dist.group.WORLD._get_sequence_number_for_group(), file=file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--fault", default="none")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--start", default="fork")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), options)
    else:
        torch.multiprocessing.start_processes(
            train, (options.ranks, options), options.ranks, start_method=options.start
        )
