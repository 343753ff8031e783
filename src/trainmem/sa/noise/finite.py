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
    laws,
    pick,
    pick_checked,
    start_law,
    symbol_values,
)

MAX_HIDDEN_STATES = 2000


def markov(
    kernel: Any, *, states: int | None = None, values: Any = None, start: Any = None
) -> Noise:
    """A Markov chain: `kernel` is a matrix, a function of x that returns one, or one law (i.i.d.).

    `values[i]` is the Z that h receives in state i (i itself by default). `start` is a state or
    a law, uniform by default.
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
    """A chain that reads its last k symbols: `kernel[oldest, ..., latest, next]`.

    `start` is a tuple of the k symbols up to Z(0), or a law over such histories.
    """
    size = _symbol_count(kernel, states)
    if order is None:
        order = None if callable(kernel) else np.ndim(kernel) - 1
    check_count("order", order)
    assert order is not None
    _check_size(size**order)
    history = np.arange(size**order)
    successor = (history[:, None] * size + np.arange(size)) % len(history)
    initial = start_law(start, (size,) * order)
    name = "Markov" if order == 1 else f"order {order}"
    shape = (size,) * (order + 1)
    return _machine(name, kernel, shape, history, successor, initial, history % size, values)


def hidden(kernel: Any, shows: Any, *, values: Any = None, start: Any = None) -> Noise:
    """A Markov chain seen through `shows`: a symbol for each state (aggregation), or a law."""
    shown = floats(shows, "shows")
    size, states = len(np.atleast_1d(shown)), np.arange(len(np.atleast_1d(shown)))
    initial = start_law(start, (size,))
    if shown.ndim == 1 and not (shown % 1).any() and shown.min() >= 0:
        successor, symbols = np.tile(states, (size, 1)), shown.astype(np.int64)
        return _machine("hidden", kernel, (size, size), states, successor, initial, symbols, values)
    if shown.ndim != 2 or callable(kernel):
        raise InputError(
            "shows must give each state a symbol 0, 1, ...; or, with a constant kernel, a law."
        )
    _check_size(shown.size)
    emission, pairs = laws(shown, "shows"), np.arange(shown.size)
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
    """Each run draws one kernel and keeps it. `kernels` holds matrices, or laws for i.i.d. noise.

    A function of x returns the stack of matrices, and needs `weights`.
    """
    size, first = _symbol_count(kernels, states), None
    if callable(kernels) and weights is None:
        raise InputError("Kernels that depend on x need weights, one for each.")
    count = len(weights if callable(kernels) else kernels)
    _check_size(count * size)
    if not callable(kernels) and np.ndim(kernels) == 2:
        first = laws(kernels, "kernels")
        kernels = np.repeat(first[:, None], size, axis=1)
    if first is None or start is not None:
        first = start_law(start, (size,))
    chances = np.full(count, 1 / count) if weights is None else laws(weights, "weights")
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
    """The first `length` symbols choose the kernel for ever: `kernels[imprint(symbols)]`.

    Until then the chain follows `kernels[before]`. This is Borkar's equation (3.2).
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
    successor = np.array(
        [pair // size * size + np.arange(size) for pair in pairs]
        + [[place[*word, symbol] for symbol in range(size)] for word in openings]
    )
    latest = np.array([word[-1] for word in openings], dtype=np.int64)
    rows, symbols = np.append(pairs, before * size + latest), np.append(pairs % size, latest)
    initial = np.zeros(len(rows))
    initial[[place[symbol,] for symbol in range(size)]] = start_law(start, (size,))
    shape = count, size, size
    return _machine("imprinted", kernels, shape, rows, successor, initial, symbols, values)


def _symbol_count(kernel: Any, states: int | None) -> int:
    if not callable(kernel):
        return laws(kernel, "kernel").shape[-1]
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
    array = laws(kernel, "the kernel")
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
    own, alias = kernel * width, np.tile(np.arange(width), (len(kernel), 1))
    for share, other in zip(own, alias, strict=True):
        poor, rich = list(np.flatnonzero(share < 1)), list(np.flatnonzero(share >= 1))
        while poor and rich:
            taker, giver = poor.pop(), rich[-1]
            other[taker] = giver
            share[giver] -= 1 - share[taker]
            if share[giver] < 1:
                poor.append(rich.pop())
    targets = np.stack([successor, np.take_along_axis(successor, alias[rows], axis=1)], axis=-1)
    return own[rows] + np.arange(width), targets.astype(np.int64)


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
