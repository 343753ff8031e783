"""Noise that is a function of a finite Markov chain, so that all about it can be computed exactly.

Each source is the same machine. A hidden state picks a row of the kernel, a column is drawn from
that row, and a table gives the next hidden state. Where a kernel is a function of x and not an
array, pass `states=`, the number of symbols.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from trainmem.errors import InputError, check_count
from trainmem.sa.noise.source import (
    FiniteModel,
    Noise,
    Point,
    floats,
    pick,
    pick_checked,
    probabilities,
    start_shares,
    symbol_values,
)

MAX_HIDDEN_STATES = 2000


def markov(
    kernel: Any, *, states: int | None = None, values: Any = None, start: Any = None
) -> Noise:
    """Make noise that is a Markov chain, or independent draws.

    Args:
        kernel: A transition matrix, a function of x that returns one, or one row of probabilities
            for independent draws.
        states: The number of symbols. It is needed only if the kernel is a function of x.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: The first state, or its probabilities. Uniform by default.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> sticky = sa.markov([[0.9, 0.1], [0.1, 0.9]], values=[-1.0, 1.0], start=1)
        >>> sa.sample(sticky, 4).tolist()
        [[1.0, 1.0, -1.0, -1.0]]
    """
    if not callable(kernel) and floats(kernel, "kernel").ndim == 1:
        start = kernel if start is None else start
        kernel = np.tile(kernel, (len(kernel), 1))
    return higher_order(kernel, order=1, states=states, values=values, start=start)


def higher_order(
    kernel: Any,
    *,
    order: int | None = None,
    states: int | None = None,
    values: Any = None,
    start: Any = None,
) -> Noise:
    """Make noise whose next symbol depends on the last k.

    Args:
        kernel: The probabilities `kernel[oldest, ..., latest, next]`, or a function of x that
            returns them.
        order: k. It is needed only if the kernel is a function of x.
        states: The number of symbols. It is needed only if the kernel is a function of x.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: A tuple of the k symbols up to Z(0), or probabilities for such tuples.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> echo = sa.higher_order([[[1, 0], [1, 0]], [[0, 1], [0, 1]]], start=(0, 1))
        >>> sa.sample(echo, 4).tolist()
        [[1, 0, 1, 0]]
    """
    size = _symbol_count(kernel, states)
    if order is None:
        order = None if callable(kernel) else np.ndim(kernel) - 1
    check_count("order", order)
    assert order is not None
    _check_size(size**order)
    history = np.arange(size**order)
    successor = (history[:, None] * size + np.arange(size)) % len(history)
    initial = start_shares(start, (size,) * order)
    name = "Markov" if order == 1 else f"order {order}"
    shape = (size,) * (order + 1)
    return _machine(name, kernel, shape, history, successor, initial, history % size, values)


def hidden(kernel: Any, shows: Any, *, values: Any = None, start: Any = None) -> Noise:
    """Make noise from a Markov chain whose state is not seen in full.

    Args:
        kernel: The hidden chain's transition matrix, or a function of x that returns one.
        shows: The symbol that each state shows, or a row of probabilities for each state.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: The first hidden state, or its probabilities. Uniform by default.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> cycle = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
        >>> sa.sample(sa.hidden(cycle, [0, 0, 1], start=0), 6).tolist()
        [[0, 0, 1, 0, 0, 1]]
    """
    shown = floats(shows, "shows")
    size, states = len(np.atleast_1d(shown)), np.arange(len(np.atleast_1d(shown)))
    initial = start_shares(start, (size,))
    if shown.ndim == 1 and not (shown % 1).any() and shown.min() >= 0:
        successor, symbols = np.tile(states, (size, 1)), shown.astype(np.int64)
        return _machine("hidden", kernel, (size, size), states, successor, initial, symbols, values)
    if shown.ndim != 2 or callable(kernel):
        raise InputError(
            "shows must give each state a symbol 0, 1, ...; or, with a constant kernel, a row of "
            "probabilities."
        )
    _check_size(shown.size)
    emission, pairs = probabilities(shown, "shows"), np.arange(shown.size)
    joint = (_constant(kernel, (size, size))[:, :, None] * emission).reshape(size, -1)
    rows, symbols = np.divmod(pairs, shown.shape[1])
    initial, successor = (initial[:, None] * emission).ravel(), np.tile(pairs, (len(pairs), 1))
    return _machine("hidden", joint, joint.shape, rows, successor, initial, symbols, values)


def mixture(
    kernels: Any,
    weights: Any = None,
    *,
    states: int | None = None,
    values: Any = None,
    start: Any = None,
) -> Noise:
    """Make noise in which each run draws one Markov chain, and keeps it.

    Args:
        kernels: The transition matrices, rows of probabilities for independent draws, or a function
            of x that returns the matrices.
        weights: The chance of each. Equal by default, and needed with a function.
        states: The number of symbols. It is needed only if the kernel is a function of x.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: The first symbol, or its probabilities.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> two_headed = sa.mixture([[1, 0], [0, 1]])
        >>> sorted(set(sa.sample(two_headed, 10, runs=20).sum(axis=1).tolist()))
        [0, 10]
    """
    size, first = _symbol_count(kernels, states), None
    if callable(kernels) and weights is None:
        raise InputError("Kernels that depend on x need weights, one for each.")
    count = len(weights if callable(kernels) else kernels)
    _check_size(count * size)
    if not callable(kernels) and np.ndim(kernels) == 2:
        first = probabilities(kernels, "kernels")
        kernels = np.repeat(first[:, None], size, axis=1)
    if first is None or start is not None:
        first = start_shares(start, (size,))
    chances = np.full(count, 1 / count) if weights is None else probabilities(weights, "weights")
    if chances.shape != (count,):
        raise InputError(f"weights must give one probability for each of {count} kernels.")
    pairs, initial = np.arange(count * size), (chances[:, None] * first).ravel()
    successor = (pairs // size * size)[:, None] + np.arange(size)
    shape = count, size, size
    return _machine("mixture", kernels, shape, pairs, successor, initial, pairs % size, values)


def imprinted(
    kernels: Any,
    imprint: Callable[[Sequence[int]], int],
    *,
    length: int = 1,
    before: int = 0,
    states: int | None = None,
    values: Any = None,
    start: Any = None,
) -> Noise:
    """Make noise whose first symbols choose its Markov chain for ever.

    This is equation (3.2) of Borkar's paper.

    Args:
        kernels: The transition matrices, or a function of x that returns them.
        imprint: A function from the first `length` symbols to the number of a matrix.
        length: How many symbols decide.
        before: The number of the matrix that applies until then.
        states: The number of symbols. It is needed only if the kernel is a function of x.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: The first symbol, or its probabilities. Uniform by default.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> stay, flip = [[1, 0], [0, 1]], [[0, 1], [1, 0]]
        >>> noise = sa.imprinted([stay, flip], lambda first: first[0], start=1)
        >>> sa.sample(noise, 4).tolist()
        [[1, 0, 1, 0]]
    """
    size = _symbol_count(kernels, states)
    check_count("length", length)
    _check_size(size ** min(length - 1, 64) + length)
    openings = [word for n in range(1, length) for word in product(range(size), repeat=n)]
    chosen = {word: imprint(word) for word in product(range(size), repeat=length)}
    count = int(max(before, *chosen.values())) + 1 if callable(kernels) else len(kernels)
    if not {before, *chosen.values()} <= set(range(count)):
        raise InputError(f"imprint and before must each name a kernel, from 0 to {count - 1}.")
    _check_size(count * size + len(openings))
    place = {word: int(kernel) * size + word[-1] for word, kernel in chosen.items()}
    place |= {word: count * size + index for index, word in enumerate(openings)}
    pairs = np.arange(count * size)
    extended = [[(*word, symbol) for symbol in range(size)] for word in openings]
    successor = np.array(
        [pair // size * size + np.arange(size) for pair in pairs]
        + [[place[word] for word in words] for words in extended]
    )
    latest = np.array([word[-1] for word in openings], dtype=np.int64)
    rows, symbols = np.append(pairs, before * size + latest), np.append(pairs % size, latest)
    initial = np.zeros(len(rows))
    initial[[place[symbol,] for symbol in range(size)]] = start_shares(start, (size,))
    shape = count, size, size
    return _machine("imprinted", kernels, shape, rows, successor, initial, symbols, values)


def _symbol_count(kernel: Any, states: int | None) -> int:
    if not callable(kernel):
        return probabilities(kernel, "kernel").shape[-1]
    if states is None:
        raise InputError("A kernel that is a function of x needs states=, the number of symbols.")
    check_count("states", states)
    return states


def _check_size(hidden_states: int) -> None:
    if hidden_states > MAX_HIDDEN_STATES:
        raise InputError(
            f"This noise needs more than the limit of {MAX_HIDDEN_STATES:,} hidden states; use "
            "fewer symbols or a shorter memory, or write it with sa.custom."
        )


def _constant(kernel: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = probabilities(kernel, "the kernel")
    if array.shape != shape:
        raise InputError(f"The kernel must have shape {shape}, not {array.shape}.")
    return array.reshape(-1, shape[-1])


def _machine(
    name: str,
    kernel: Any,
    shape: tuple[int, ...],
    rows: np.ndarray,
    successor: np.ndarray,
    initial: np.ndarray,
    symbols: np.ndarray,
    values: Any,
) -> Noise:
    fixed = None if callable(kernel) else _constant(kernel, shape)

    def matrix(x: Point) -> np.ndarray:
        chances = _constant(kernel(x), shape) if fixed is None else fixed
        full = np.zeros((len(rows), len(rows)))
        np.put_along_axis(full, successor, chances[rows], axis=1)
        return full

    model = FiniteModel(matrix, initial, symbols, symbol_values(values, symbols.max() + 1))
    common: dict[str, Any] = {"values": model.values[symbols], "model": model}
    if fixed is None:
        table = initial, rows, successor
        return Noise(name, _start, _step_at_x, table, user=kernel, reads_x=True, **common)
    return Noise(name, _start, _step, (initial, *_aliases(fixed, rows, successor)), **common)


def _aliases(
    kernel: np.ndarray, rows: np.ndarray, successor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Walker's alias tables: a draw is one uniform number and two look-ups, with no search."""
    width = kernel.shape[1]
    shares, alias = kernel * width, np.tile(np.arange(width), (len(kernel), 1))
    for share, other in zip(shares, alias, strict=True):
        poor, rich = list(np.flatnonzero(share < 1)), list(np.flatnonzero(share >= 1))
        while poor and rich:
            taker, giver = poor.pop(), rich[-1]
            other[taker] = giver
            share[giver] -= 1 - share[taker]
            if share[giver] < 1:
                poor.append(rich.pop())
    targets = np.stack([successor, np.take_along_axis(successor, alias[rows], axis=1)], axis=-1)
    return shares[rows] + np.arange(width), targets.astype(np.int64)


def _start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    return pick(table[0], rng.random())


def _step(state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    _, cuts, targets = table
    spot = rng.random() * cuts.shape[1]
    row, column = np.uint64(state), np.uint64(spot)  # unsigned: no test for negative indices
    return targets[row, column, np.uint64(spot >= cuts[row, column])]


def _step_at_x(state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    _, rows, successor = table
    width = successor.shape[1]
    row = np.asarray(user(x)).ravel()[rows[state] * width : (rows[state] + 1) * width]
    return successor[state, pick_checked(row, rng.random())]
