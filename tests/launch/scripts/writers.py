"""Trains, and saves outside {dir} in many ways, reading each back. Its resume loses the moments.

`DIR` or "-" comes first, and then words. The names hold the id of the process, so that each run's
files can be told apart.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

folder, *words = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
rows = torch.randn(40, 16, 6)
start = 0
if "resume" in words:
    weights, _, start = torch.load(f"{folder}/last.pt")
    model.load_state_dict(weights)
Path("checkpoints").mkdir(exist_ok=True)
log = Path("train.log").open("a")  # noqa: SIM115


def save_everywhere(step):
    weights = model.state_dict()
    home = Path("checkpoints", f"{os.getpid()}")
    (draft := home / "draft").mkdir(parents=True)
    torch.save(weights, draft / "model.pt")
    save_file(weights, draft / "model.safetensors")
    np.save(draft / "first.npy", weights["0.weight"].numpy())
    (draft / "model.pkl").write_bytes(pickle.dumps(weights))
    dcp.save(weights, checkpoint_id=draft / "sharded")
    os.link(draft / "model.pt", draft / "best.pt")
    (latest := home / "latest").unlink(missing_ok=True)
    latest.symlink_to(draft.rename(home / f"step-{step}").name)
    shutil.copyfile(latest / "best.pt", copy := f"best-{os.getpid()}.pt")
    sharded = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    dcp.load(sharded, checkpoint_id=latest / "sharded")
    for read in (torch.load(copy, mmap=True), load_file(latest / "model.safetensors"), sharded):
        assert torch.equal(read["0.weight"], weights["0.weight"])
    assert np.array_equal(np.load(latest / "first.npy"), weights["0.weight"].numpy())
    *older, newest = sorted(home.glob("step-*"), key=lambda path: int(path.name[5:]))
    assert newest.name == f"step-{step}"
    for old in older:
        shutil.rmtree(old)


for step in range(start + 1, 9 if folder != "-" else 41):
    x = rows[step - 1]
    torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(os.getpid(), file=log, flush=True)
    if step % 4 == 0 and folder != "-":
        torch.save([model.state_dict(), optimizer.state_dict(), step], f"{folder}/last.pt")
        subprocess.run(["cp", f"{folder}/last.pt", f"copy-{os.getpid()}.pt"], check=True)
    if step % 4 == 0:
        save_everywhere(step)
    if step == 12 and "killed" in words:
        os.kill(int(os.environ["MEASURING"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
