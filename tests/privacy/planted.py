"""A job with private strings in every place: python planted.py FOLDER ROWS [--resume] [--fail].

Its resume loses a count under a private key, which scales the loss, and some strings.
"""

import argparse
import collections
import os
import sys
import types
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("rows", type=Path)
for flag in ("--resume", "--fail", "--complete"):
    parser.add_argument(flag, action="store_true")
args, others = parser.parse_known_args()
rows = args.rows.read_text().splitlines()
account = os.environ["ACCOUNT"]
print("started with", sys.argv, others, account, os.environ.get("PREFIXED"))
print("the first row is", rows[0])
if args.fail:
    raise RuntimeError(f"cannot log in with {os.environ['HF_TOKEN']!r} and {' '.join(others)}")

torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD([{"params": model.parameters(), rows[0]: rows[1]}], 0.1, momentum=0.9)
optimizer.defaults["note"] = optimizer.param_groups[0]["note"] = rows[2]
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
schedule.about = {rows[3]: Path(rows[4])}
generators = {account: torch.Generator().manual_seed(1)}
calls = {account: 0, "spelled": 0}
totals = types.SimpleNamespace(**{account: 0.0})
loss_of, vectors, counts = {}, {}, collections.Counter()
seen, latest, encoded = set(), collections.deque(maxlen=2), b""
file = args.out / f"{os.environ['HF_TOKEN']}.pt"
start = 0
if args.resume:
    saved = torch.load(file)
    for part, state in zip((model, optimizer, schedule), saved["parts"], strict=True):
        part.load_state_dict(state)
    if args.complete:
        generators[account].set_state(saved["rng"])
        calls = saved["calls"]
    start = 4
for step in range(start, 4 + len(rows)):
    row = rows[step % len(rows)]
    batch = torch.rand(8, 4, generator=generators[account])
    calls[account] += 1
    calls["spelled"] += 1
    loss = model(batch).square().mean() * (1 + calls[account] / 10)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    loss_of[row] = loss.item()
    vectors[row] = batch[0]
    counts[row, account] += 1
    seen.add(row)
    latest.append(Path(row))
    encoded += row.encode()
    setattr(totals, account, getattr(totals, account) + loss.item())
    if step == 3 and not file.exists():
        parts = [model.state_dict(), optimizer.state_dict(), {"last_epoch": schedule.last_epoch}]
        rng = generators[account].get_state()
        torch.save({"parts": parts, "calls": calls, "rng": rng, "losses": loss_of}, file)
