"""The inner loops. The same code runs compiled and as plain Python, with the same random draws."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from trainmem.progress import progress
from trainmem.sa.noise.source import Point
from trainmem.sa.simulation.compiling import compiled

BLOCK_STEPS = 400_000  # runs share a generator in blocks of about this much work
Function = Callable[..., Any]


def iteration_loop(
    start: Function,
    step: Function,
    user: Function,
    read: Function,
    h: Function,
    martingale: Function,
    project: Function,
    load: Function,
    move: Function,
    coast: Function,
    clip: Function,
    size: Function,
    store: Function,
) -> Function:
    def loop(
        low: int,
        high: int,
        rng: np.random.Generator,
        table: Any,
        values: Any,
        room: int,
        gains: np.ndarray,
        kept: np.ndarray,
        bounds: np.ndarray,
        sigma: float,
        momentum: float,
        limit: float,
        paths: np.ndarray,
        diverged_at: np.ndarray,
    ) -> None:
        for run in range(low, high):
            x, memory, sizes = load(paths[run, 0]), np.zeros(room), gains[run % len(gains)]
            state = start(x, run, memory, table, user, rng)
            slot, next_kept, velocity = 1, kept[1], load(np.zeros(paths.shape[2]))
            for n in range(len(sizes)):
                drift = h(x, read(state, values))
                state = step(state, x, n, memory, table, user, rng)
                if momentum:
                    velocity = move(velocity, x, 1.0, drift, martingale, sigma, rng)
                    x, velocity = coast(x, sizes[n], velocity, momentum)
                else:
                    x = move(x, x, sizes[n], drift, martingale, sigma, rng)
                x = project(clip(x, bounds))
                if not size(x) <= limit:
                    diverged_at[run] = n + 1
                    break
                if n + 1 == next_kept:
                    store(paths, run, slot, x)
                    slot += 1
                    next_kept = kept[min(slot, len(kept) - 1)]

    return loop


def sampling_loop(start: Function, step: Function, user: Function) -> Function:
    def loop(
        low: int, high: int, rng: Any, table: Any, room: int, x: Point, states: np.ndarray
    ) -> None:
        for run in range(low, high):
            memory = np.zeros(room)
            state = start(x, run, memory, table, user, rng)
            for n in range(states.shape[1]):
                states[run, n] = state
                state = step(state, x, n, memory, table, user, rng)

    return loop


def read_value(state: int, values: np.ndarray) -> Any:
    return values[np.uint64(state)]


def read_state(state: Any, values: None) -> Any:
    return state


def unchanged(x: Point) -> Point:
    return x


def unbounded(x: Point, bounds: np.ndarray) -> Point:
    return x


def _load_number(row: np.ndarray) -> float:
    return row[0]


# Each of these adds a·(drift + martingale noise at x) to y, which is x or the velocity.
def _move_number(
    y: float, x: float, a: float, drift: float, extra: Any, sigma: float, rng: Any
) -> float:
    return y + a * drift


def _shake_number(
    y: float, x: float, a: float, drift: float, extra: Any, sigma: float, rng: Any
) -> float:
    return y + a * (drift + sigma * rng.standard_normal())


def _kick_number(
    y: float, x: float, a: float, drift: float, extra: Any, sigma: float, rng: Any
) -> float:
    return y + a * (drift + extra(x, rng))


def _coast_number(x: float, a: float, velocity: float, momentum: float) -> tuple[float, float]:
    return x + a * velocity, momentum * velocity


def _clip_number(x: float, bounds: np.ndarray) -> float:
    return bounds[0, 0] if x < bounds[0, 0] else bounds[1, 0] if x > bounds[1, 0] else x


def _size_number(x: float) -> float:
    return abs(x)


def _store_number(paths: np.ndarray, run: int, slot: int, x: float) -> None:
    paths[run, slot, 0] = x


def _load_vector(row: np.ndarray) -> np.ndarray:
    return row.copy()


def _move_vector(y: Any, x: Any, a: float, drift: Any, extra: Any, sigma: float, rng: Any) -> Any:
    for i in range(len(x)):
        y[i] += a * drift[i]
    return y


def _shake_vector(y: Any, x: Any, a: float, drift: Any, extra: Any, sigma: float, rng: Any) -> Any:
    for i in range(len(x)):
        y[i] += a * (drift[i] + sigma * rng.standard_normal())
    return y


def _kick_vector(y: Any, x: Any, a: float, drift: Any, extra: Any, sigma: float, rng: Any) -> Any:
    kick = extra(x, rng)
    for i in range(len(x)):
        y[i] += a * (drift[i] + kick[i])
    return y


def _coast_vector(x: Any, a: float, velocity: Any, momentum: float) -> tuple[Any, Any]:
    for i in range(len(x)):
        x[i] += a * velocity[i]
        velocity[i] *= momentum
    return x, velocity


def _clip_vector(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    for i in range(len(x)):
        if x[i] < bounds[0, i]:
            x[i] = bounds[0, i]
        elif x[i] > bounds[1, i]:
            x[i] = bounds[1, i]
    return x


def _size_vector(x: np.ndarray) -> float:
    total = 0.0
    for i in range(len(x)):
        total += abs(x[i])
    return total


def _store_vector(paths: np.ndarray, run: int, slot: int, x: np.ndarray) -> None:
    for i in range(len(x)):
        paths[run, slot, i] = x[i]


def arithmetic(vector: bool, martingale: Any, bounded: bool) -> tuple[Function, ...]:
    """The `load, move, coast, clip, size, store` that suit x and the options."""
    kind = 2 if callable(martingale) else int(martingale > 0)
    if vector:
        move: Function = (_move_vector, _shake_vector, _kick_vector)[kind]
        clip: Function = _clip_vector if bounded else unbounded
        return _load_vector, move, _coast_vector, clip, _size_vector, _store_vector
    move = (_move_number, _shake_number, _kick_number)[kind]
    clip = _clip_number if bounded else unbounded
    return _load_number, move, _coast_number, clip, _size_number, _store_number


@lru_cache(maxsize=256)
def _compiled_loop(make: Function, parts: tuple[Any, ...]) -> Function:
    return numba.njit(make(*parts), nogil=True, error_model="numpy")


def run_loop(
    make: Function,
    parts: Sequence[Function],
    arguments: tuple[Any, ...],
    *,
    runs: int,
    steps: int,
    seed: int,
    threads: int | None,
    compile: bool,
) -> list[str]:
    """Run `make(*parts)` over all runs. Returns a caution if numba could not compile it."""
    loop, cautions, workers = make(*parts), [], 1
    if compile:
        try:
            fast = _compiled_loop(make, tuple(map(compiled, parts)))
            fast(0, 0, np.random.default_rng(0), *arguments)
            loop, workers = (
                fast,
                threads or min(numba.config.NUMBA_NUM_THREADS, os.cpu_count() or 1),
            )
        except (NumbaError, UnsupportedBytecodeError) as error:
            cautions.append(
                f"numba could not compile your functions ({_reason(error)}), so plain Python ran "
                "them, which is far slower. Pass compile=False to choose that yourself."
            )
    block = max(1, BLOCK_STEPS // steps)

    def work(low: int) -> int:
        high = min(low + block, runs)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            loop(low, high, np.random.default_rng([seed, low]), *arguments)
        return high - low

    pool = ThreadPoolExecutor(workers)
    try:
        with progress("runs", runs) as advance:
            for done in (pool.map if workers > 1 else map)(work, range(0, runs, block)):
                advance(done)
    finally:
        pool.shutdown(cancel_futures=True)
    return cautions


def _reason(error: Exception) -> str:
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines()
    return next((line for line in lines if line and "pipeline" not in line), "")[:160].strip()
