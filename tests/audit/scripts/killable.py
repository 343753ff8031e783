"""Ways to save. With KILL=n it dies by SIGKILL just before the nth change of its second save."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import torch
from torch import nn

out, way, resume = Path(sys.argv[2]), sys.argv[4], "--resume" in sys.argv
changes = [0]


def change(action, *args):
    changes[0] += step == 6
    if step == 6 and changes[0] == int(os.environ.get("KILL", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    action(*args)


def write(value, path):
    with path.open("wb") as file:
        change(torch.save, value, file)


def save(weights, rest):
    if way == "in-place":
        write([weights, rest], out / "last.pt")
    elif way in ("atomic", "background", "delete-first"):
        if way == "delete-first":
            change((out / "last.pt").unlink, True)
        write([weights, rest], out / "draft")
        change(os.replace, out / "draft", out / "last.pt")
    elif way == "unflushed":
        with (out / "draft").open("wb") as file:
            torch.save([weights, rest], content := io.BytesIO())
            file.write(content.getvalue()[:-9])
            file.flush()
            file.write(content.getvalue()[-9:])
            change(os.replace, out / "draft", out / "last.pt")
            change(file.flush)
    elif way == "versions":
        write([weights, rest], out / ("last-v1.pt" if resume else "last.pt"))
    elif way == "cp":
        write([weights, rest], out / "draft")
        subprocess.run(["cp", out / "draft", out / "last.pt"], check=True)
    elif way == "two-files":
        for name, value in (("weights.pt", weights), ("rest.pt", rest)):
            write(value, out / "draft")
            change(os.replace, out / "draft", out / name)
    else:
        old, draft = list(out.glob("step-*")), out / "draft"
        draft.mkdir()
        write(weights, draft / "weights.pt")
        write(rest, draft / "rest.pt")
        change(os.replace, draft, out / f"step-{step}")
        for folder in old:
            change(shutil.rmtree, folder)


def load():
    if way not in ("two-files", "folders"):
        return torch.load(out / "last.pt") if (out / "last.pt").exists() else None
    folder = max(out.glob("step-*")) if way == "folders" else out
    return torch.load(folder / "weights.pt"), torch.load(folder / "rest.pt")


torch.manual_seed(0)
model, x, done = nn.Linear(4, 2), torch.randn(10, 8, 4), 0
optimizer = torch.optim.Adam(model.parameters(), 0.05)
if resume and (saved := load()):
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1]["optimizer"])
    done = saved[1]["step"]
for step in range(done + 1, 9):
    model(x[step]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 0:
        state = model.state_dict(), {"optimizer": optimizer.state_dict(), "step": step}
        if way == "background":
            (writer := threading.Thread(target=save, args=state)).start()
            writer.join()
        else:
            save(*state)
print(done, model.bias.tolist())
