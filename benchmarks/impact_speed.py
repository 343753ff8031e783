"""`impact` against a careful plain loop, and its memory as the horizon grows.

Both sides train the kept state and eight changes on the same batches, and read the held-out loss
after the same steps. Rounds alternate, and the median ratio of their wall times is given.
"""

import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import trainmem as tm
from trainmem.measure.paired import readings

STEPS, REPEATS, ROUNDS = 50, 64, int(os.environ.get("ROUNDS", 3))
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16).float(), torch.tensor(y)
train, probe = TensorDataset(x[:1500], y[:1500]), [(x[1500:], y[1500:])]
data = tm.histories.batches(train, steps=STEPS)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)


def step(batch, factor=1.0):
    optimizer.param_groups[0]["lr"] = 0.003 * factor
    optimizer.zero_grad()
    cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


for batch in tm.histories.batches(train, steps=200)(np.random.default_rng(0)):
    step(batch)
learner = tm.Learner(model, optimizer)


def plain_loop(points):
    """The final mean excess of each change. The snapshot is cached, and restored in place."""
    first, second, count = (
        [state[slot] for state in optimizer.state.values()]
        for slot in ("exp_avg", "exp_avg_sq", "step")
    )
    live = [*model.state_dict().values(), *first, *second, *count]
    snapshot, read = [tensor.clone() for tensor in live], set(readings(STEPS, points))

    def branch(batches, zero=(), dtype=None, rebuild=0, warm=1):
        torch._foreach_copy_(live, snapshot)
        for tensor in zero:
            tensor.zero_()
        for tensor in (*first, *second) if dtype else ():
            tensor.copy_(tensor.to(dtype))
        for batch in batches[:rebuild]:
            step(batch, 0.0)
        losses = []
        for index, batch in enumerate(batches):
            step(batch, min(1, (index + 1) / warm))
            if index + 1 not in read:
                continue
            model.eval()
            with torch.inference_mode():
                losses.append(cross_entropy(model(probe[0][0]), probe[0][1]).item())
            model.train()
        return np.array(losses)

    everything = [*first, *second, *count]
    changes = {
        "optimizer reset": {"zero": everything},
        "optimizer reset + warm-up": {"zero": everything, "warm": STEPS // 10},
        "warm-up alone": {"warm": STEPS // 10},
        "first moment dropped": {"zero": first},
        "moments zeroed": {"zero": [*first, *second]},
        "moments rebuilt": {"zero": everything, "rebuild": 10},
        "optimizer in bf16": {"dtype": torch.bfloat16},
        "optimizer in fp16": {"dtype": torch.float16},
    }
    excess = []
    for repeat in range(REPEATS):
        batches = data(np.random.default_rng([0, repeat]))
        kept = branch(batches)
        excess.append([branch(batches, **options) - kept for options in changes.values()])
    torch._foreach_copy_(live, snapshot)
    return np.mean(excess, axis=0)[:, -1]


def ours(points):
    result = tm.impact(learner, data, probe, repeats=REPEATS, points=points)
    str(result)
    return result.verdicts["final"].to_numpy()


def timed(function, points):
    began = time.perf_counter()
    return function(points), time.perf_counter() - began


def peak_memory(steps, engine):
    """In a process of its own. The batches are views, so that only our memory could grow."""
    views = list(zip(x[:1472].split(32), y[:1472].split(32), strict=True))
    draw = lambda rng: [views[index] for index in rng.integers(len(views), size=steps)]  # noqa: E731
    options = {"changes": "optimizer reset", "repeats": 16 if engine == "batched" else 2}
    str(tm.impact(learner, draw, probe, engine=engine, **options))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)  # Linux counts in KiB


if sys.argv[1:2] == ["peak"]:
    peak_memory(int(sys.argv[2]), sys.argv[3])
elif sys.argv[1:] == ["memory"]:
    for engine in ("loop", "batched"):
        for steps in (100, 1000, 3000):
            command = [sys.executable, __file__, "peak", str(steps), engine]
            print(
                f"{engine}, {steps} steps: {int(subprocess.check_output(command))} MB at the peak"
            )
else:
    tm.impact(learner, tm.histories.batches(train, steps=1), probe)  # the imports of a first call
    for points in (STEPS, 10):
        ratios = []
        for _ in range(ROUNDS):
            (expected, plain), (found, seconds) = timed(plain_loop, points), timed(ours, points)
            np.testing.assert_allclose(found, expected, rtol=0.05, atol=1e-3)
            ratios.append(plain / seconds)
            print(f"{points} readings: plain loop {plain:.1f} s, ours {seconds:.1f} s", flush=True)
        print(f"median ratio {statistics.median(ratios):.1f}")
