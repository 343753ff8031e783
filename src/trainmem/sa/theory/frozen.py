"""Noise with x held still: its long-run distributions, its Markov mimic and its mixing time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.sa.noise.finite import MAX_HIDDEN_STATES, higher_order
from trainmem.sa.noise.source import (
    FiniteModel,
    LimitLaws,
    Noise,
    Point,
    as_point,
    check_noise,
    check_range,
)
from trainmem.sa.simulation.iteration import sample
from trainmem.stats.autocovariance import autocovariance
from trainmem.streams import chain as chains
from trainmem.streams.chain import Chain, normalised
from trainmem.streams.columns import label_text

SAMPLE_RUNS, SAMPLE_STEPS, MOST_SYMBOLS = 100, 2000, 64
LONGEST_SETTLING = 10_000


@dataclass(frozen=True)
class Sampled:
    """Paths of a source that has no finite model, as symbols that stand for `values`."""

    symbols: np.ndarray
    values: np.ndarray
    rounded: bool  # real values were replaced by the means of cells
    draws: np.ndarray  # the paths before any rounding


@dataclass(frozen=True, repr=False)
class NoiseMimic:
    """`kernel[oldest, ..., latest, next]`, its chain over histories, and itself as a source."""

    kernel: np.ndarray
    chain: Chain
    noise: Noise
    exact: bool

    def __repr__(self) -> str:
        how = "exact" if self.exact else "estimated from simulated paths"
        return f"Markov mimic of order {self.kernel.ndim - 1} ({how}):\n{self.kernel.round(4)}"


def long_run_shares(matrix: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The share of time that a chain spends in each state, averaged over where it is absorbed."""
    classes, transient = _structure((matrix > 0).tobytes(), len(matrix))
    if len(classes[0]) == len(matrix):
        return chains.stationary(matrix)
    distribution = np.zeros(len(matrix))
    for members, mass in zip(
        classes, start @ chains.absorption(matrix, classes, transient), strict=True
    ):
        distribution[members] = mass * chains.stationary(matrix[np.ix_(members, members)])
    return distribution


@lru_cache(maxsize=16)
def _structure(links: bytes, size: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Closed classes and transient states. They seldom change from one x to the next."""
    classes = chains.communicating_sets(np.frombuffer(links, bool).reshape(size, size), closed=True)
    return classes, np.setdiff1d(np.arange(size), np.concatenate(classes))


def closed_classes(model: FiniteModel, x: Point) -> list[tuple[np.ndarray, float]]:
    """The stationary distribution of each class, and the probability of ending in it."""
    chain, classes = Chain(model.matrix(x), ()), []
    for closed, chance in zip(chain.classes, model.initial @ chain.absorption, strict=True):
        distribution = np.zeros(len(model.initial))
        distribution[closed.members] = closed.stationary
        classes.append((distribution, float(chance)))
    return classes


def reachable_classes(model: FiniteModel, x: Point) -> list[tuple[np.ndarray, float]]:
    return [(shares, chance) for shares, chance in closed_classes(model, x) if chance > 0]


def word_shares(
    model: FiniteModel, matrix: np.ndarray, start: np.ndarray, length: int
) -> np.ndarray:
    """The joint distribution of `length` consecutive symbols, given that of the first state."""
    shows = model.symbols == np.arange(len(model.values))[:, None]
    joint = shows * start
    for _ in range(length - 2):
        joint = (joint @ matrix)[..., None, :] * shows
    return joint.sum(axis=-1) if length == 1 else joint @ matrix @ shows.T


def sampled(noise: Noise, x: Point, seed: int, compile: bool = True) -> Sampled:
    runs, steps = noise.extent or (SAMPLE_RUNS, SAMPLE_STEPS)
    draws = sample(noise, steps, runs=runs, x=x, seed=seed, compile=compile)
    flat = draws.reshape(runs * steps, *draws.shape[2:])
    if not np.isfinite(flat).all():
        raise InputError("The noise gave a value that is not finite; mend its step function.")
    values, symbols = np.unique(flat, axis=0 if flat.ndim > 1 else None, return_inverse=True)
    if len(values) <= (MOST_SYMBOLS if values.dtype.kind == "f" else 1000):
        return Sampled(symbols.reshape(runs, steps), values, False, draws)
    # Halve every cell along its widest coordinate, and stand for each by its mean.
    points, cells = flat.reshape(len(flat), -1), [np.arange(len(flat))]
    for _ in range(int(np.log2(MOST_SYMBOLS))):
        sides = [points[cell, np.argmax(points[cell].var(axis=0))] for cell in cells]
        above = [side > side.mean() for side in sides]
        cells = [
            cell[m] for cell, up in zip(cells, above, strict=True) for m in (~up, up) if m.any()
        ]
    for index, cell in enumerate(cells):
        symbols.ravel()[cell] = index
    means = np.array([flat[cell].mean(axis=0) for cell in cells])
    return Sampled(symbols.reshape(runs, steps), means, True, draws)


def mimic(noise: Noise, x: Any = 0.0, *, order: int = 1, seed: int = 0) -> NoiseMimic:
    """Find the Markov chain that has the same transition probabilities as a noise source.

    It pools all runs, so it blends groups of runs that behave differently; `predict` keeps them
    apart.

    A mimic of order k covers updates that read at most k + 1 consecutive symbols.

    Args:
        noise: The source.
        x: Where x is held, for noise that depends on it.
        order: How many past symbols the chain reads.
        seed: For a source that has to be sampled.

    Returns:
        The mimic. `kernel` holds its probabilities, `noise` is itself as a source, and `exact` is
            false if it was estimated from samples.

    Example:
        >>> from trainmem import sa
        >>> echo = sa.higher_order([[[0.9, 0.1]] * 2, [[0.1, 0.9]] * 2])
        >>> sa.mimic(echo).kernel.round(2).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    check_noise(noise)
    check_count("order", order)
    x = as_point(x, "x")
    return mimic_of(noise.model or noise.limit_laws or sampled(noise, x, seed), x, order)


def mimic_of(source: FiniteModel | LimitLaws | Sampled, x: Point, order: int = 1) -> NoiseMimic:
    size = len(source.values)
    if size ** min(order, 64) > MAX_HIDDEN_STATES:
        raise InputError(
            f"A mimic of order {order} needs more than the limit of {MAX_HIDDEN_STATES:,} "
            "histories; lower order."
        )
    if isinstance(source, FiniteModel):
        kernel, start = exact_kernel(source, x, order)
    elif isinstance(source, LimitLaws):
        histories = source.laws
        for _ in range(order - 1):
            histories = (histories[:, :, None] * source.laws[:, None]).reshape(len(histories), -1)
        kernel = normalised(histories.T @ source.laws, np.nan).reshape((size,) * (order + 1))
        start = histories.mean(axis=0)
    else:
        words = np.lib.stride_tricks.sliding_window_view(source.symbols, order + 1, axis=1)
        counts, start = np.zeros((size,) * (order + 1)), np.zeros((size,) * order)
        np.add.at(counts, tuple(words.reshape(-1, order + 1).T), 1)
        np.add.at(start, tuple(source.symbols[:, :order].T), 1 / len(source.symbols))
        kernel = normalised(counts, np.nan)
    usable = np.where(np.isnan(kernel), 1 / size, kernel)  # for histories that never occur
    noise = higher_order(usable, values=source.values, start=start)
    assert noise.model is not None
    matrix = noise.model.matrix(x)
    matrix[np.isnan(kernel).any(axis=-1).ravel()] = np.nan
    names = [label_text(value if np.ndim(value) == 0 else tuple(value)) for value in source.values]
    chain = Chain(matrix, [" → ".join(word) for word in product(names, repeat=order)])
    return NoiseMimic(kernel, chain, noise, isinstance(source, FiniteModel))


def exact_kernel(model: FiniteModel, x: Point, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Histories that die out get the distribution that they have while they last."""
    matrix = model.matrix(x)
    lasting = word_shares(model, matrix, long_run_shares(matrix, model.initial), order + 1)
    passing = np.flatnonzero(long_run_shares(matrix, np.full(len(matrix), 1 / len(matrix))) == 0)
    visits = np.zeros(len(matrix))
    staying = np.eye(len(passing)) - matrix[np.ix_(passing, passing)]
    visits[passing] = np.maximum(np.linalg.lstsq(staying.T, model.initial[passing])[0], 0)
    early = word_shares(model, matrix, visits, order + 1)
    counts = np.where(lasting.sum(axis=-1, keepdims=True) > 0, lasting, early)
    return normalised(counts, np.nan), word_shares(model, matrix, model.initial, order)


def reads_x(noise: Noise, x: Point, others: list[Point]) -> bool:
    """Whether the same random draws give other noise when x is elsewhere."""
    if not noise.reads_x or noise.model:
        return noise.reads_x
    here = sample(noise, 200, runs=5, x=x)
    try:
        return any(not np.array_equal(here, sample(noise, 200, runs=5, x=y)) for y in others)
    except InputError:  # it is not even defined there
        return True


def settling_time(noise: Noise, x: Any = 0.0, *, tolerance: float = 0.01, seed: int = 0) -> int:
    """Count the steps that a noise source needs to forget its start.

    For a finite source this is exact, in total variation. For others it is where the measured
    autocorrelations of Z and Z² fall below the tolerance for good.

    Args:
        noise: The source.
        x: Where x is held, for noise that depends on it.
        tolerance: How much of the start may remain.
        seed: For a source that has to be sampled.

    Returns:
        The number of steps.

    Example:
        >>> from trainmem import sa
        >>> sa.settling_time(sa.markov([[0.9, 0.1], [0.1, 0.9]]))
        18
    """
    check_noise(noise)
    check_range("tolerance", tolerance, 1e-12, 0.5)
    x = as_point(x, "x")
    if noise.model:
        steps = _first_true(_settled(noise.model.matrix(x), tolerance))
    else:
        steps = _decorrelation(sampled(noise, x, seed), tolerance)
    if steps is None:
        raise InputError(
            "The noise does not settle within the steps examined, so finite differences cannot "
            "see its long-run distribution; pass settle= to choose a time yourself."
        )
    return steps


def _settled(matrix: np.ndarray, tolerance: float) -> Callable[[int], bool]:
    period = int(np.lcm.reduce([closed.period for closed in Chain(matrix, ()).classes]))
    limit = np.linalg.matrix_power(matrix, period)
    for _ in range(40):
        limit = normalised(limit @ limit)

    def settled(steps: int) -> bool:
        power = np.linalg.matrix_power(matrix, steps)
        return bool(np.abs(power - limit @ power).sum(axis=1).max() / 2 <= tolerance)

    return settled


def _first_true(holds: Callable[[int], bool]) -> int | None:
    low, high = 0, LONGEST_SETTLING
    if not holds(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _decorrelation(paths: Sampled, tolerance: float) -> int | None:
    z = paths.values.reshape(len(paths.values), -1)[paths.symbols].astype(float)
    return correlation_length(np.concatenate([z, z**2], axis=2), tolerance)


def correlation_length(features: np.ndarray, tolerance: float) -> int | None:
    """The lag from which `features[run, step, i]` are all uncorrelated, if the runs reach it."""
    features = features - features.mean(axis=(0, 1))
    steps = features.shape[1]
    covariance = autocovariance(features, axis=1).mean(axis=0)[: steps // 4]
    varies = covariance[0] * steps > 1e-12
    if not varies.any():
        return 1
    correlation = np.abs(covariance[:, varies] / covariance[0, varies]).max(axis=1)
    floor = 4 * np.sqrt(2 * (correlation**2).sum() / features[..., 0].size)  # Bartlett's formula
    level = max(tolerance, floor)
    last = int(np.flatnonzero(correlation > level).max(initial=0)) + 1
    if last >= len(correlation) or level > 0.5:
        return None
    return int(np.ceil(last * np.log(tolerance) / np.log(level)))  # extend a geometric decay
