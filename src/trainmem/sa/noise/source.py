"""What a noise source is: two small functions that run the same compiled or not, and their data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import register_jitable

from trainmem.errors import InputError
from trainmem.report.text import counted

Point = Any  # a float, or a vector of floats: whichever x0 is


def unused(*arguments: Any) -> float:
    return 0.0


@dataclass(frozen=True)
class FiniteModel:
    """A source seen as a finite Markov chain of hidden states, each of which shows one symbol."""

    matrix: Callable[[Point], np.ndarray]
    initial: np.ndarray
    symbols: np.ndarray
    values: np.ndarray  # of each symbol


@dataclass(frozen=True)
class LimitLaws:
    """The distributions (rows) that a run may end with, where theory says that it becomes i.i.d."""

    laws: np.ndarray
    values: np.ndarray
    continuum: bool = False  # the rows are a sample from a continuum


@dataclass(frozen=True, eq=False, repr=False)
class Noise:
    """A source of Z(0), Z(1), ... Make one with `sa.markov`, `sa.polya_urn` and their like.

    `start(x, run, memory, table, user, rng)` gives the first state, and
    `step(state, x, n, memory, table, user, rng)` the state at n + 1. Z is `values[state]`, or the
    state itself if there are no values. `memory` is the run's own scratch space, `table` holds
    the source's constants, and `user` is a function of the user's.
    """

    name: str
    start: Callable[..., Any]
    step: Callable[..., Any]
    table: tuple[Any, ...]
    values: np.ndarray | None
    memory: int = 0
    user: Callable[..., Any] = unused
    reads_x: bool = False  # whether it may
    model: FiniteModel | None = None
    limit_laws: LimitLaws | None = None
    extent: tuple[int, int] | None = None  # of a replayed log: runs, and rows in the shortest
    note: str = ""

    def __repr__(self) -> str:
        return f"<noise: {self.name}>"


def check_noise(noise: object, steps: int = 0) -> None:
    if not isinstance(noise, Noise):
        raise InputError(f"noise must be a source such as sa.markov(matrix), not {noise!r}.")
    if noise.extent and steps > noise.extent[1]:
        raise InputError(
            f"The replayed log has a run of only {noise.extent[1]:,} rows, and {steps:,} are "
            "needed; lower steps."
        )


class Walker:
    """One run of a source, stepped from Python, that can be branched."""

    def __init__(self, noise: Noise, x: Point, rng: np.random.Generator, run: int = 0) -> None:
        self.noise, self.memory, self.n = noise, np.zeros(noise.memory), 0
        self.state = noise.start(x, run, self.memory, noise.table, noise.user, rng)

    @property
    def z(self) -> Any:
        return self.state if self.noise.values is None else self.noise.values[self.state]

    def advance(self, x: Point, steps: int, rng: np.random.Generator) -> Any:
        noise = self.noise
        for n in range(self.n, self.n + steps):
            self.state = noise.step(self.state, x, n, self.memory, noise.table, noise.user, rng)
        self.n += steps
        return self.z

    def branch(self) -> "Walker":
        twin = object.__new__(Walker)
        twin.noise, twin.memory, twin.n = self.noise, self.memory.copy(), self.n
        twin.state = self.state.copy() if isinstance(self.state, np.ndarray) else self.state
        return twin


@register_jitable
def pick(weights: np.ndarray, uniform: float) -> int:
    """An index with chance proportional to its weight."""
    left = uniform * weights.sum()
    for index in range(len(weights) - 1):
        left -= weights[index]
        if left < 0:
            return index
    return len(weights) - 1


@register_jitable
def pick_checked(row: np.ndarray, uniform: float) -> int:
    if not (abs(row.sum() - 1) <= 1e-6 and row.min() >= -1e-7):
        raise InputError(
            "The kernel gave a row that is not a probability distribution at an x that a run "
            "reached; clip its entries, or keep x within bounds."
        )
    return pick(row, uniform)


def floats(given: Any, name: str) -> np.ndarray:
    try:
        array = np.array(given, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number or a regular array of numbers.") from None
    if not array.size or not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite numbers, not {given!r}.")
    return array


def probabilities(given: Any, name: str) -> np.ndarray:
    """An array whose last axis holds probabilities."""
    array = np.atleast_1d(floats(given, name))
    sums = array.sum(axis=-1)
    if array.min() < -1e-7 or np.abs(sums - 1).max() > 1e-6:
        worst = sums.flat[np.argmax(np.abs(sums - 1))]
        fault = f"holds {array.min():.6g}" if array.min() < -1e-7 else f"sums to {worst:.6g}"
        raise InputError(f"Each row of {name} must be probabilities that sum to 1; one {fault}.")
    return np.maximum(array, 0)


def start_shares(start: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform by default; else one state (a tuple, for a history) or probabilities. Flat."""
    distribution = np.zeros(shape)
    if start is None:
        return np.full(distribution.size, 1 / distribution.size)
    if isinstance(start, int | np.integer) or (isinstance(start, tuple) and len(shape) > 1):
        index = np.atleast_1d(start)
        if len(index) != len(shape) or not ((index >= 0) & (index < shape)).all():
            states = counted(len(shape), "state")
            raise InputError(f"start must be {states} below {shape[0]}, not {start}.")
        distribution[tuple(index)] = 1
        return distribution.ravel()
    given = probabilities(floats(start, "start").ravel(), "start")
    if given.size != distribution.size:
        raise InputError(f"start must give {distribution.size} probabilities, not {given.size}.")
    return given


def symbol_values(values: Any, count: int) -> np.ndarray:
    """What h receives for each symbol: its number unless told otherwise."""
    if values is None:
        return np.arange(count)
    array = floats(values, "values")
    if array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"values must give a number or a vector for each of {count} symbols.")
    return array.astype(np.int64) if np.asarray(values).dtype.kind in "iub" else array


def check_range(name: str, given: Any, low: float, high: float) -> float:
    if not isinstance(given, int | float | np.number) or not low <= given <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {given!r}.")
    return float(given)


def as_point(x: Any, name: str = "x0") -> Point:
    point = floats(x, name)
    if point.ndim > 1:
        raise InputError(f"{name} must be a number or a vector, not of shape {point.shape}.")
    return point[()]
