"""1,000 runs of 20,000 steps on an 8-state chain: trainmem against NumPy and quantecon.

python benchmarks/sa_speed.py
"""

import time
from collections.abc import Callable

import numba
import numpy as np
import quantecon

from trainmem import sa

RUNS, STEPS = 1000, 20_000
MATRIX = np.random.default_rng(0).dirichlet(np.ones(8), 8)


def ours(threads: int | None = None, momentum: float = 0.0) -> float:
    noise = sa.markov(MATRIX)
    runs = sa.simulate(
        lambda x, z: z - x, noise, 0.0, runs=RUNS, steps=STEPS, threads=threads, momentum=momentum
    )
    return runs.final.mean()


def numpy_loop() -> float:
    rng, cumulative = np.random.default_rng(0), MATRIX.cumsum(axis=1)[:, :-1].copy()
    z, x = rng.integers(8, size=RUNS), np.zeros(RUNS)
    for n in range(STEPS):
        x += (z - x) / (n + 1)
        z = (rng.random((RUNS, 1)) > cumulative[z]).sum(axis=1)
    return x.mean()


def quantecon_paths() -> float:
    paths = quantecon.MarkovChain(MATRIX).simulate_indices(STEPS, num_reps=RUNS, random_state=0)
    return paths[:10].mean()


def main() -> None:
    contenders: dict[str, Callable[[], float]] = {
        f"trainmem, {numba.config.NUMBA_NUM_THREADS} threads": ours,
        "trainmem, 1 thread": lambda: ours(1),
        "the same with momentum": lambda: ours(1, 0.5),
        "NumPy loop over runs": numpy_loop,
        "quantecon, paths alone": quantecon_paths,
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(6):  # interleaved, so that a busy machine slows all alike
        for name, contender in contenders.items():
            start = time.perf_counter()
            mean = contender()
            seconds[name].append(time.perf_counter() - start)
            assert abs(mean - quantecon.gth_solve(MATRIX - np.eye(8)) @ np.arange(8)) < 0.05
    base = min(next(iter(seconds.values()))[1:])
    for name, (first, *rest) in seconds.items():
        print(f"{name:26}{min(rest):7.3f} s {min(rest) / base:6.1f}×   first call {first:.2f} s")


if __name__ == "__main__":
    main()
