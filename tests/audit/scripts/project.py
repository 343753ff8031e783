"""The ways in which large projects write and find their checkpoints."""

import argparse
import copy
import multiprocessing
import shutil
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--fault")
parser.add_argument("--resume", nargs="?", const="latest/state.pt")
options = parser.parse_args()
faults, out = options.fault.split("+"), options.out

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
asked, writers = [], []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))


def live(update):
    if "dcp" in faults:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        weights, moments = get_state_dict(model, optimizer)
    else:
        weights, moments = model.state_dict(), optimizer.state_dict()
    return {"model": weights, "optimizer": moments, "update": update, "rng": torch.get_rng_state()}


def write(state):
    folder = out / f"step-{state['update']}"
    folder.mkdir()
    if "dcp" in faults:
        torch.distributed.checkpoint.save(state, checkpoint_id=folder / "state.pt")
    else:
        torch.save(state, folder / "state.pt")
    older = [path for path in out.glob("step-*") if path != folder]
    (out / "latest").unlink(missing_ok=True)
    (out / "latest").symlink_to(folder.name)
    for path in older:
        shutil.rmtree(path)


def save(update):
    if not {"thread", "process"} & set(faults):
        return write(live(update))
    for writer in writers:
        writer.join()
    state = live(update) if "race" in faults else copy.deepcopy(live(update))
    kind = threading.Thread if "thread" in faults else multiprocessing.get_context("fork").Process
    writers.append(kind(target=write, args=(state,)))
    return writers[-1].start()


def load(path):
    if "dcp" in faults:
        from torch.distributed.checkpoint.state_dict import set_state_dict

        state = live(0)
        wanted = {k: v for k, v in state.items() if k != "optimizer" or "lost" not in faults}
        torch.distributed.checkpoint.load(wanted, checkpoint_id=path)
        state |= wanted
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        state = torch.load(path)
        model.load_state_dict(state["model"])
        if "lost" not in faults:
            optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["rng"])
    return state["update"]


for update in range(load(out / options.resume) + 1 if options.resume else 1, 21):
    x = torch.randn(8, 5)
    (model(x)[:, 0] - x.sum(1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if {"thread", "process"} & set(faults):
        time.sleep(0.01)
    if asked or (update % 6 == 0 and "preempted" not in faults):
        save(update)
    if asked:
        break
for writer in writers:
    writer.join()
torch.save(model.state_dict(), out / "export.pt")
