"""trainmem against the plain loop, on the same work with the same results.

    python benchmarks/backflow_speed.py [mlp] [cnn] [precision] [scaling]

trainmem's times include its controls, its trial of the engines and the summary.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import plain_loop
import torch
from scipy import stats
from sklearn.datasets import load_digits

import trainmem as tm
from trainmem.stats import precision as planning
from trainmem.stats.intervals import t_interval
from trainmem.zoo.models import cnn

CONDITIONS = ("carry", "reset")
X, Y = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(X))
X, Y = torch.tensor(X[ORDER] / 16, dtype=torch.float32), torch.tensor(Y[ORDER])
DIGITS_PROBE = [(X[:500], Y[:500])]


def different_rows(x, y, batch):
    def histories(rng):
        rows = torch.from_numpy(rng.choice(len(x), 9 * batch, replace=False))
        batches = list(zip(x[rows].split(batch), y[rows].split(batch), strict=True))
        return batches[:3], batches[3:6], batches[6:]

    return histories


DIGITS_HISTORIES = different_rows(X[500:], Y[500:], 32)


def trained(model, x, y, batch, epochs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model, optimizer


def digits_model(seed):
    torch.manual_seed(seed)
    layers = (torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    return trained(torch.nn.Sequential(*layers), X[500:], Y[500:], 32, epochs=3)


def timed(function):
    began = time.perf_counter()
    value = function()
    return time.perf_counter() - began, value


def ours(source, histories, probe, **options):
    result = tm.backflow(source, histories, probe, conditions=CONDITIONS, **options)
    assert len(result.summary) == 6
    return result


def race(name, pair, histories, probe, repeats, rounds):
    """Rounds alternate, and the medians are compared."""
    plain, fast = [], []
    for _ in range(rounds):
        seconds, expected = timed(lambda: plain_loop.backflow(*pair, histories, probe, 0, repeats))
        plain.append(seconds)
        seconds, result = timed(lambda: ours(tm.Learner(*pair), histories, probe, repeats=repeats))
        fast.append(seconds)
    gap = np.abs(result.frame["delta"].to_numpy() - expected.ravel()).max()
    print(
        f"{name}: plain {np.median(plain):.3f} s, trainmem {np.median(fast):.3f} s "
        f"({result.manifest['engine']['name']}; first call {fast[0]:.3f} s), "
        f"{np.median(plain) / np.median(fast):.2f}×; largest difference in Δ {gap:.1e}"
    )
    assert gap < 1e-4


def mlp():
    race("MLP", digits_model(0), DIGITS_HISTORIES, DIGITS_PROBE, repeats=256, rounds=7)


def convolutional():
    torch.manual_seed(0)
    x = torch.rand(6000, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    y = torch.randint(100, (6000,))
    model = cnn((3, 32, 32), 100).to(memory_format=torch.channels_last)
    pair = trained(model, x[2000:], y[2000:], 256, epochs=1)
    for size in (500, 64):
        probe = list(zip(x[:2000].split(size), y[:2000].split(size), strict=True))
        histories = different_rows(x[2000:], y[2000:], 256)
        race(f"CNN, probe in batches of {size}", pair, histories, probe, repeats=12, rounds=1)


def learner(seed):
    return tm.Learner(*digits_model(seed))


def to_precision():
    """The time to the expected half-width of 5 seeds × 128 repeats, and the coverage on the way."""
    world = ours(learner, DIGITS_HISTORIES, DIGITS_PROBE, seeds=100, repeats=128).frame
    world = (
        world.query("condition == 'carry' and metric == 'tv'")["delta"].to_numpy().reshape(100, 128)
    )
    # E[s] is 0.94 σ for five units.
    target = stats.t.ppf(0.975, 4) * 0.94 * world.mean(1).std(ddof=1) / 5**0.5
    between, within = planning.variance_components(list(world))
    print(
        f"target half-width {target:.2e}; {between / (between + within):.0%} of the variance is "
        "between seeds"
    )

    def plain(first):
        seeds = range(first, first + 5)
        return [
            plain_loop.backflow(*digits_model(s), DIGITS_HISTORIES, DIGITS_PROBE, s, 128)
            for s in seeds
        ]

    slow, fast, widths, designs = [], [], [], []
    for first in range(1000, 3400, 100):
        if first % 800 == 200:
            slow.append(timed(lambda first=first: plain(first))[0])
        pilot = {"seeds": range(first, first + 5), "precision": target}
        seconds, result = timed(
            lambda pilot=pilot: ours(learner, DIGITS_HISTORIES, DIGITS_PROBE, **pilot)
        )
        fast.append(seconds)
        widths.append(result.summary["high"][0] - result.summary["mean"][0])
        designs.append(
            (len(result.manifest["design"]["seeds"]), result.manifest["design"]["repeats"])
        )
    base = np.median([timed(lambda: digits_model(0))[0] for _ in range(9)])
    print(
        f"precision: plain {np.mean(slow):.2f} s, trainmem {np.mean(fast):.2f} s over {len(fast)} "
        f"pilots, {np.mean(slow) / np.mean(fast):.1f}×; mean half-width {np.mean(widths):.2e}; "
        "mean "
        f"design {np.mean(designs, axis=0).round(1)}; one base model takes {base:.3f} s"
    )
    print(
        "coverage over 1,000 pilots: "
        f"{coverage(world, target, seed_cost=base / (np.mean(slow) / 6400)):.1%}"
    )


def coverage(world, target, seed_cost):
    """Seeds and their repeats are drawn from the measured table. Costs are in repeats."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        seeds = world[rng.integers(len(world), size=planning.MAX_SEEDS)]
        pilot = [rng.choice(own, 16) for own in seeds[:5]]
        design = planning.design(pilot, target, seed_cost, 1)
        drawn = np.array([rng.choice(own, design.repeats) for own in seeds[: design.seeds]])
        drawn[:5, :16] = pilot
        estimate = t_interval(drawn.mean(1))
        covered += estimate.low <= world.mean() <= estimate.high
    return covered / 1000


def scaling():
    for engine, repeats in (("auto", 256), ("auto", 2560), ("loop", 64), ("loop", 640)):
        subprocess.run([sys.executable, __file__, "once", engine, str(repeats)], check=True)


def once(engine, repeats):
    arguments = (learner(0), DIGITS_HISTORIES, DIGITS_PROBE)
    ours(*arguments, repeats=16, engine=engine)  # imports
    seconds, _ = timed(lambda: ours(*arguments, repeats=int(repeats), engine=engine))
    # Not getrusage, whose peak a child inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(f"{engine}, {repeats} repeats: {seconds:.2f} s, peak memory {peak:.0f} MB")


if __name__ == "__main__":
    parts = {"mlp": mlp, "cnn": convolutional, "precision": to_precision, "scaling": scaling}
    if sys.argv[1:2] == ["once"]:
        once(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or parts:
            parts[name]()
