"""False alarms, power and coverage of `trainmem stream`, on logs whose truth is known.

python benchmarks/stream_calibration.py [REPEATS [PART OF A CASE'S NAME]]

A name begins with its table: tests, drift or bars.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.signal import lfilter

from trainmem.streams.chain import stationary
from trainmem.streams.drift import drift_test, leaves_for_good
from trainmem.streams.error_bars import error_bars
from trainmem.streams.mimic import fit_mimic
from trainmem.streams.order import order_test, order_within_runs
from trainmem.streams.sequences import Sequences
from trainmem.streams.sharing import sharing_test

Draw = Callable[[np.random.Generator], Sequences]


def dense(rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet(np.full(3, 5.0), 3)


def sparse(rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet(np.full(10, 0.5), 10)


def sticky(rng: np.random.Generator) -> np.ndarray:
    return 0.92 * np.eye(8) + 0.08 * rng.dirichlet(np.ones(8), 8)


def rare(rng: np.random.Generator) -> np.ndarray:
    return rng.dirichlet([20, 20, 20, 0.5, 0.5, 0.2], 6)


def walk(matrix: np.ndarray, runs: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    cumulative, paths = matrix.cumsum(axis=1)[:, :-1], np.empty((steps, runs), dtype=np.int32)
    paths[0] = rng.integers(len(matrix), size=runs)
    for step, uniform in enumerate(rng.random((steps - 1, runs, 1))):
        paths[step + 1] = (uniform > cumulative[paths[step]]).sum(axis=1)
    return paths.T


def as_log(runs: Sequence[np.ndarray] | np.ndarray, values: np.ndarray | None = None) -> Sequences:
    labels, states = np.unique(np.concatenate(list(runs)), return_inverse=True)
    lengths, numbers = np.array([len(run) for run in runs]), np.arange(len(runs))
    starts, names = np.cumsum(lengths) - lengths, list(map(str, numbers))
    return Sequences(
        states.astype(np.int32), list(map(str, labels)), starts, numbers, names, values=values
    )


def chain(kind: Callable, runs: int, steps: int, rng: np.random.Generator) -> Sequences:
    return as_log(walk(kind(rng), runs, steps, rng))


def lag_copy(runs: int, steps: int, rng: np.random.Generator) -> Sequences:
    pairs = np.array([[0.9, 0.1, 0, 0], [0, 0, 0.9, 0.1], [0.1, 0.9, 0, 0], [0, 0, 0.1, 0.9]])
    return as_log(walk(pairs, runs, steps, rng) % 2)


def coin(chances: np.ndarray, rng: np.random.Generator) -> Sequences:
    return as_log((rng.random(chances.shape) < chances).astype(int))


def hidden(lean: float, flip: float, runs: int, steps: int, rng: np.random.Generator) -> Sequences:
    """A coin whose bias flips between ½ - lean and ½ + lean, with chance `flip` a step."""
    flips = (rng.random((runs, steps)) < flip).cumsum(axis=1) + rng.integers(2, size=(runs, 1))
    return coin(0.5 + lean * (-1) ** flips, rng)


def binned(values: np.ndarray) -> Sequences:
    return as_log(np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values), values.ravel())


def autoregression(keep: float, steps: int, rng: np.random.Generator) -> Sequences:
    return binned(lfilter([1], [1, -keep], rng.normal(size=(1, steps + 1000)))[:, 1000:])


def falling_loss(runs: int, steps: int, rng: np.random.Generator) -> Sequences:
    return binned(rng.gamma(4, 0.25, (runs, steps)) * (0.1 + 50 / (25 + np.arange(steps))))


def ruin(top: int, episodes: int, rng: np.random.Generator) -> Sequences:
    """Fair walks from the middle, each until it reaches 0 or `top`."""
    paths = top // 2 + np.pad(
        rng.choice([-1, 1], (episodes, 10 * top**2)), [(0, 0), (1, 0)]
    ).cumsum(1)
    return as_log([path[: np.argmax(path % top == 0) + 1] for path in paths])


def tests(log: Sequences, rng: np.random.Generator) -> list[float]:
    test, order = order_test(log, 1, rng), order_within_runs(log, 4, rng)
    shared = sharing_test(log, order, rng).p if len(log.run_names) > 1 else None
    return [np.nan if p is None else p <= 0.05 for p in (test.p, test.p_calibrated, shared)]


def drifts(log: Sequences, rng: np.random.Generator) -> list[float]:
    """Whether the finding is "Yes" or "Probably", by the test or through transient states."""
    order = order_within_runs(log, 4, rng) if len(log.run_names) > 1 else 1
    p = drift_test(log, order, rng).p
    return [p is not None and (p <= 0.05 or leaves_for_good(log, fit_mimic(log).chain))]


def covers(truth: float, log: Sequences, rng: np.random.Generator) -> list[float]:
    """Whether the first quantity's interval covers, if there is one, and whether there is."""
    bars = error_bars(log, fit_mimic(log).chain, False)
    shown = bool(bars) and np.isfinite(bars[0].low)
    return [bars[0].low <= truth <= bars[0].high if shown else np.nan, shown]


def sticky_shares(steps: int, rng: np.random.Generator) -> list[float]:
    """The same for the share of every state of a sticky chain."""
    matrix = sticky(rng)
    log, truth = as_log(walk(matrix, 1, steps, rng)), stationary(matrix)
    bars = error_bars(log, fit_mimic(log).chain, False)[1:]
    hits = [b.low <= truth[int(b.quantity[-1])] <= b.high for b in bars if np.isfinite(b.low)]
    return [np.mean(hits) if hits else np.nan, len(hits) / len(truth)]


SHAPES = ((1, 300), (1, 1000), (3, 300), (20, 100), (200, 10))
STEADY: dict[str, Draw] = {
    **{
        f"{kind.__name__} {runs} × {steps}": partial(chain, kind, runs, steps)
        for kind in (dense, sparse, sticky, rare)
        for runs, steps in SHAPES
    },
    "dense 1 × 120": partial(chain, dense, 1, 120),
    "episodes, 100 to 0 or 5": partial(ruin, 5, 100),
    "episodes, 20 to 0 or 12": partial(ruin, 12, 20),
    "lag-2 copy 1 × 200": partial(lag_copy, 1, 200),
    "lag-2 copy 20 × 200": partial(lag_copy, 20, 200),
    "slow hidden 10 × 1000": partial(hidden, 0.2, 0.02, 10, 1000),
    "slow hidden 1 × 1000": partial(hidden, 0.2, 0.02, 1, 1000),
    "slow hidden 1 × 500": partial(hidden, 0.2, 0.02, 1, 500),
    "binned AR(1) at 0.9, 1 × 500": partial(autoregression, 0.9, 500),
}
DRIFTING: dict[str, Draw] = {
    "real: ramp 1 × 600": partial(coin, np.linspace(0.35, 0.65, 600)[None]),
    "real: ramp 100 × 10": partial(coin, np.tile(np.linspace(0.35, 0.65, 10), (100, 1))),
    "real: shift 1 × 1000": partial(coin, np.repeat([0.42, 0.58], 500)[None]),
    "real: falling loss 1 × 1500": partial(falling_loss, 1, 1500),
}
MEANS: dict[str, tuple[float, Draw]] = {
    "fair coin 1 × 100": (0.5, partial(coin, np.full((1, 100), 0.5))),
    "fair coin 1 × 5000": (0.5, partial(coin, np.full((1, 5000), 0.5))),
    "faint slow bias 1 × 20000": (0.5, partial(hidden, 0.02, 0.0005, 1, 20_000)),
    "faint slow bias 5 × 4000": (0.5, partial(hidden, 0.02, 0.0005, 5, 4000)),
    "slow hidden 1 × 1000": (0.5, partial(hidden, 0.2, 0.02, 1, 1000)),
    "slow hidden 40 × 100": (0.5, partial(hidden, 0.2, 0.02, 40, 100)),
    "AR(1) at 0.9, 1 × 500": (0.0, partial(autoregression, 0.9, 500)),
    "AR(1) at 0.99, 1 × 2000": (0.0, partial(autoregression, 0.99, 2000)),
    "beyond the limit: faint slow bias 1 × 20000": (0.5, partial(hidden, 0.02, 0.0001, 1, 20_000)),
}


def main(repeats: int, only: str) -> None:
    def on(draw: Draw, judge: Callable) -> Callable:
        return lambda rng: judge(draw(rng), rng)

    tables = {
        "tests (p <= 0.05: order by χ², order calibrated, shared distribution)": {
            name: on(draw, tests) for name, draw in STEADY.items()
        },
        "drift (reported)": {name: on(draw, drifts) for name, draw in (STEADY | DRIFTING).items()},
        "bars (covering, shown)": {
            **{name: on(draw, partial(covers, truth)) for name, (truth, draw) in MEANS.items()},
            **{f"sticky shares 1 × {n}": partial(sticky_shares, n) for n in (300, 1000, 5000)},
        },
    }
    for title, cases in tables.items():
        print(f"{title}: shares of {repeats} logs")
        for name, case in cases.items():
            if only in f"{title.split()[0]} {name}":
                rng = np.random.default_rng(0)
                found = np.ma.masked_invalid(np.array([case(rng) for _ in range(repeats)], float))
                rates = found.mean(axis=0).filled(np.nan)
                print(f"  {name:46}" + "".join(f"{rate:8.3f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, "".join(sys.argv[2:]))
