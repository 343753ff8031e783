"""Trains, and before update 5 writes past Python. Its resume loses the moments.

`DIR` or "-" comes first, and then words. The file that WRITES_TO names gets a line each time.
"""

import ctypes
import os
import sys

import torch

folder, *words = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Linear(6, 3)
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
rows = torch.randn(40, 16, 6)
start = 0
if "resume" in words:
    weights, _, start = torch.load(f"{folder}/last.pt")
    model.load_state_dict(weights)

for step in range(start + 1, 8 if folder != "-" else 41):
    if step == 5:
        libc = ctypes.CDLL(None)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        line = b"%d\n" % os.getpid()
        libc.write(libc.open(os.environ["WRITES_TO"].encode(), flags, 0o644), line, len(line))
    x = rows[step - 1]
    torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    print("update", step)
    if step == 4 and folder != "-":
        torch.save([model.state_dict(), optimizer.state_dict(), step], f"{folder}/last.pt")
