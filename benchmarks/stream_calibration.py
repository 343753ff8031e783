"""False alarms and power of `trainmem stream`, on chains whose truth is known.

python benchmarks/stream_calibration.py [REPEATS [PART OF A CASE'S NAME]]
"""

import sys
from collections.abc import Callable

import numpy as np

from trainmem.streams.drift import drift_test
from trainmem.streams.order import order_test, order_within_runs
from trainmem.streams.sequences import Sequences
from trainmem.streams.sharing import sharing_test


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


def as_log(paths: np.ndarray) -> Sequences:
    runs, steps = paths.shape
    labels, names = (list(map(str, range(count))) for count in (paths.max() + 1, runs))
    return Sequences(paths.ravel(), labels, np.arange(runs) * steps, np.arange(runs), names)


def lag_copy(runs: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    pairs = np.array([[0.9, 0.1, 0, 0], [0, 0, 0.9, 0.1], [0.1, 0.9, 0, 0], [0, 0, 0.1, 0.9]])
    return walk(pairs, runs, steps, rng) % 2


def slow_hidden(runs: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    mood = walk(np.array([[0.98, 0.02], [0.02, 0.98]]), runs, steps, rng)
    return (rng.random(mood.shape) < 0.3 + 0.4 * mood).astype(np.int32)


def alarms(draw: Callable[[np.random.Generator], np.ndarray], repeats: int) -> np.ndarray:
    rng, found = np.random.default_rng(0), []
    for _ in range(repeats):
        log = as_log(draw(rng))
        test, shared = order_test(log, 1, rng), None
        order = order_within_runs(log, 4, rng)
        if len(log.run_names) > 1:
            shared = sharing_test(log, order, rng).p
        found.append([test.p, test.p_calibrated, shared, drift_test(log, order, rng).p])
    ps = np.array(found, dtype=float)
    return np.where(np.isnan(ps).all(axis=0), np.nan, (ps <= 0.05).mean(axis=0))


def main(repeats: int, only: str) -> None:
    print(f"Share of {repeats} logs with p <= 0.05")
    print(f"{'':28}{'order, χ²':>12}{'calibrated':>12}{'shared law':>12}{'drift':>12}")
    cases = [
        (f"{kind.__name__} {r} × {n}", lambda rng, k=kind, r=r, n=n: walk(k(rng), r, n, rng))
        for kind in (dense, sparse, sticky, rare)
        for r, n in ((1, 300), (1, 1000), (3, 300), (20, 100), (200, 10))
    ]
    cases += [
        ("lag-2 copy 1 × 200", lambda rng: lag_copy(1, 200, rng)),
        ("lag-2 copy 20 × 200", lambda rng: lag_copy(20, 200, rng)),
        ("slow hidden 10 × 1000", lambda rng: slow_hidden(10, 1000, rng)),
    ]
    for name, draw in (case for case in cases if only in case[0]):
        print(f"{name:28}" + "".join(f"{rate:12.3f}" for rate in alarms(draw, repeats)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000, "".join(sys.argv[2:]))
