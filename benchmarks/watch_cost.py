"""What `trainmem watch` adds to an update and to a save, as ratios within one run.

Usage: [torchrun --nproc-per-node 2] benchmarks/watch_cost.py resnet18|distilgpt2|long [UPDATES]

The watcher's own time is measured directly, since 2% is less than the drift between two runs.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from trainmem.observe.tracking import thread
from trainmem.watching.job import Watch

name = sys.argv[1]
updates = int(sys.argv[2]) if sys.argv[2:] else 100_000 if name == "long" else 12
ranks = int(os.environ.get("WORLD_SIZE", 1))
on_gpu = torch.cuda.is_available()
device = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
)
if name == "resnet18":
    import torchvision

    net, x = torchvision.models.resnet18(num_classes=10), torch.randn(32, 3, 32, 32)
elif name == "distilgpt2":
    import transformers

    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    x = torch.randint(50_000, (2, 32))
else:
    net, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
model, x = net.to(device), x.to(device)
if ranks > 1:
    torch.distributed.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(net)

spent = 0.0
enter, leave = thread._Unobserved.__enter__, thread._Unobserved.__exit__


def timed_enter(self):
    if on_gpu:
        torch.cuda.synchronize()
    self.began = time.perf_counter()
    enter(self)


def timed_leave(self, *error):
    global spent
    spent += 0 if self._before[1] else time.perf_counter() - self.began
    return leave(self, *error)


def timed(work):
    """The seconds of the job's own work, and of the watcher's."""
    before, began = spent, time.perf_counter()
    work()
    return time.perf_counter() - began - (spent - before), spent - before


def update():
    output = model(x)
    getattr(output, "logits", output).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def save():
    torch.save([net.state_dict(), optimizer.state_dict()], folder / "last.pt")


thread._Unobserved.__enter__, thread._Unobserved.__exit__ = timed_enter, timed_leave
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    Watch(folder / "record", strict=False).attach()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    update()
    if name == "long":
        for done in range(1, updates + 1):
            update()
            if done in (updates // 10, updates):
                print(
                    f"{done:,} updates: {resource.getrusage(0).ru_maxrss / 1024:.1f} MB at the peak"
                )
        sys.exit()
    own, ours = map(statistics.median, zip(*(timed(update) for _ in range(updates)), strict=True))
    saves = [(*timed(save), timed(update)[1] - ours) for _ in range(3)]
    saving, at_save, at_pass = map(statistics.median, zip(*saves, strict=True))
if not int(os.environ.get("RANK", 0)):
    print(
        f"{name} on {ranks} rank(s), {device}: {ours * 1e3:.1f} ms, or {ours / own:.2%}, an update"
    )
    print(f"a save takes {saving:.2f} s; its fingerprint {at_save / saving:.2f} of that,", end=" ")
    print(f"and the one at the next pass {at_pass / saving:.2f}")
