"""How long a resume takes to get to batch 100,000: with --keep, and by fetching its way there."""

import os
import subprocess
import sys
import tempfile

JOB = """
import itertools, os, sys, time, torch
BATCHES = 100_000
rows = torch.utils.data.TensorDataset(torch.zeros(1, 4).expand(32 * (BATCHES + 10), 4))
loader = torch.utils.data.DataLoader(rows, 32, shuffle=True)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

def update(batch):
    model(batch[0]).sum().backward()
    optimizer.step()

if os.path.exists("last.pt"):
    weights, moments = torch.load("last.pt")
    began = time.perf_counter()
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    batch = next(itertools.islice(loader, int(sys.argv[1]) * BATCHES, None))
    print(time.perf_counter() - began)
    update(batch)
else:
    for number, batch in enumerate(loader, 1):
        if number < 3 or number == BATCHES:
            update(batch)
        if number == BATCHES:
            torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
            break
"""
KEEP = [sys.executable, "-m", "trainmem", "watch", "--keep", "rng,data", "--record", "record", "--"]

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    subprocess.run([*KEEP, sys.executable, "-c", JOB, "0"], check=True)
    kept = float(subprocess.check_output([*KEEP, sys.executable, "-c", JOB, "0"]))
    fetched = float(subprocess.check_output([sys.executable, "-c", JOB, "1"]))
print(f"with --keep: {kept:.2f} s; by fetching: {fetched / kept:.0f} times as long")
