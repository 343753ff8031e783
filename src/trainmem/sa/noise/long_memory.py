"""Noise that no small Markov chain describes: urns, attention, events, logs and the user's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from trainmem.errors import InputError, check_count
from trainmem.sa.noise.source import (
    LimitLaws,
    Noise,
    Point,
    check_range,
    floats,
    pick,
    pick_checked,
    start_shares,
    symbol_values,
)


def polya_urn(balls: Any = (1, 1), *, added: float = 1.0, values: Any = None) -> Noise:
    """Make noise from an urn that gains balls of each colour drawn. Z is that colour.

    Args:
        balls: How many balls of each colour it starts with.
        added: How many more are put back with the one drawn.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> shares = sa.sample(sa.polya_urn(), 100, runs=20).mean(axis=1)
        >>> bool(shares.std() > 0.2)  # each run settles at a share of its own
        True
    """
    counts = np.atleast_1d(floats(balls, "balls"))
    if counts.ndim != 1 or len(counts) < 2 or counts.min() <= 0:
        raise InputError("balls must give a positive count for each of at least two colours.")
    added = check_range("added", added, 1e-9, 1e9)
    values, table = symbol_values(values, len(counts)), (counts, added)
    limits = LimitLaws(_dirichlet_points(counts / added), values, continuum=True)
    return Noise("Pólya urn", _urn_start, _urn_step, table, values, len(counts), limit_laws=limits)


def _dirichlet_points(shape: np.ndarray, count: int = 500) -> np.ndarray:
    """Cover a Dirichlet distribution evenly, by breaking a stick at Beta quantiles."""
    rng, points, left = np.random.default_rng(0), [], np.ones(count)
    for colour in range(len(shape) - 1):
        levels = (rng.permutation(count) + 0.5) / count
        points.append(left * special.betaincinv(shape[colour], shape[colour + 1 :].sum(), levels))
        left = left - points[-1]
    return np.column_stack([*points, left])


def _urn_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    for colour in range(len(memory)):
        memory[colour] = table[0][colour]
    return pick(memory, rng.random())


def _urn_step(state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    memory[state] += table[1]
    return pick(memory, rng.random())


def elephant(p: float, *, first: float = 1.0) -> Noise:
    """Make steps of ±1, each of which repeats or reverses a random earlier step.

    Args:
        p: The chance that the earlier step is repeated.
        first: The chance that the first step is +1.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> sa.sample(sa.elephant(1.0), 3).tolist()
        [[1.0, 1.0, 1.0]]
    """
    table = check_range("p", p, 0, 1), check_range("first", first, 0, 1)
    signs = np.array([-1.0, 1.0])
    note = (
        f"With p = {p:g} the elephant's mean step fades only as n^{2 * p - 2:.2g}: its memory lies "
        "in the fluctuations, which neither the ODE nor the mimic describes."
    )
    return Noise(
        "elephant walk",
        _elephant_start,
        _elephant_step,
        table,
        signs,
        memory=1,
        limit_laws=LimitLaws(np.full((1, 2), 0.5), signs) if p < 1 else None,
        note=note if 0.75 <= p < 1 else "",
    )


def _elephant_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    return int(rng.random() < table[1])


def _elephant_step(
    state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any
) -> int:
    memory[0] += state
    upward = memory[0] / (n + 1)
    return int(rng.random() < table[0] * upward + (1 - table[0]) * (1 - upward))


def attention(
    window: int | None,
    *,
    scores: Any = ((0.0, 0.0), (0.0, 0.0)),
    slip: float = 0.05,
    prompt: Any = (0,),
    values: Any = None,
) -> Noise:
    """Make noise whose next symbol is a softmax-weighted vote of the recent ones.

    Args:
        window: How many of the last symbols vote. None means all.
        scores: A past symbol j votes for itself with weight exp(scores[latest, j]).
        slip: The chance that a uniform symbol is taken instead.
        prompt: The symbols up to and including Z(0).
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> sa.sample(sa.attention(2, slip=0, prompt=[1, 1]), 4).tolist()
        [[1, 1, 1, 1]]
    """
    logits, past = floats(scores, "scores"), np.atleast_1d(floats(prompt, "prompt"))
    if logits.ndim != 2 or logits.shape[0] != logits.shape[1] or np.ptp(logits) > 700:
        raise InputError("scores must be a square matrix, with entries less than 700 apart.")
    if past.ndim != 1 or not np.isin(past, range(len(logits))).all():
        raise InputError(f"prompt must be a list of symbols from 0 to {len(logits) - 1}.")
    if window is not None:
        check_count("window", window)
        check_range("window", window, 1, 1e7)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    table = weights, past.astype(np.int64), window or 0, check_range("slip", slip, 0, 1)
    values, memory = symbol_values(values, len(logits)), 2 * len(logits) + (window or 0)
    return Noise("attention", _attention_start, _attention_step, table, values, memory)


# Memory holds each symbol's count in the window, room for the votes, and the window as a ring.
def _attention_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    weights, prompt, window, _ = table
    for position in range(max(0, len(prompt) - 1 - window) if window else 0, len(prompt) - 1):
        memory[prompt[position]] += 1
        if window:
            memory[2 * len(weights) + position % window] = prompt[position]
    return prompt[-1]


def _attention_step(
    state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any
) -> int:
    weights, prompt, window, slip = table
    size, position = len(weights), len(prompt) - 1 + n
    memory[state] += 1
    if window:
        slot = 2 * size + position % window
        if position >= window:
            memory[int(memory[slot])] -= 1
        memory[slot] = state
    if rng.random() < slip:
        return int(rng.random() * size)
    for symbol in range(size):
        memory[size + symbol] = memory[symbol] * weights[state, symbol]
    return pick(memory[size : 2 * size], rng.random())


def event_weighted(
    kernel: Callable[[Point, float], Any],
    marks: Any,
    *,
    alpha: float,
    forgets: bool = False,
    values: Any = None,
    start: Any = None,
) -> Noise:
    """Make noise whose transitions depend on a weighted sum ξ of past events.

    Args:
        kernel: A function `(x, ξ)` that returns a transition matrix.
        marks: A visit to symbol i is an event of size `marks[i]`; 0 means no event.
        alpha: An event at time τ has weight α^τ, as in equation (3.3) of Borkar's paper. So early
            events rule, and ξ freezes.
        forgets: If true, its weight at time n is α^(n − τ), so it fades.
        values: The Z that `h` receives for each symbol: a number or a vector. By default the
            symbol's own number.
        start: The first symbol, or its probabilities. Uniform by default.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> def kernel(x, xi):  # give 1 until the events sum to more than 1.6
        ...     return [[1, 0], [1, 0]] if xi > 1.6 else [[0, 1], [0, 1]]
        >>> sa.sample(sa.event_weighted(kernel, [0, 1], alpha=0.5, start=1), 5).tolist()
        [[1, 1, 1, 0, 0]]
    """
    sizes = np.atleast_1d(floats(marks, "marks"))
    if not callable(kernel) or sizes.ndim != 1:
        raise InputError("kernel must be a function of (x, ξ), and marks one number a symbol.")
    alpha = check_range("alpha", alpha, 1e-9, 1 - 1e-9)
    table = start_shares(start, sizes.shape), sizes, alpha, bool(forgets)
    name, values = "event-weighted", symbol_values(values, len(sizes))
    return Noise(name, _event_start, _event_step, table, values, 2, kernel, reads_x=True)


def _event_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    memory[1] = 1  # the weight of the next event; memory[0] is ξ
    return pick(table[0], rng.random())


def _event_step(state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    _, marks, alpha, forgets = table
    if forgets:
        memory[0] = alpha * memory[0] + marks[state]
    elif memory[1] > 1e-300:  # subnormal numbers are slow, and add nothing
        memory[0] += memory[1] * marks[state]
        memory[1] *= alpha
    matrix = np.asarray(user(x, memory[0]))
    if matrix.shape != (len(marks), len(marks)):
        raise InputError("kernel(x, ξ) must return a square matrix, with a row for each mark.")
    return pick_checked(matrix[state], rng.random())


def replay(
    data: Any, *, column: str | None = None, group: str | None = None, time: str | None = None
) -> Noise:
    """Play back a log as noise. Simulated run i replays the log's run i, and so on round.

    Args:
        data: The log, as for `trainmem.stream`. Numbers reach `h` as they are, and text labels as
            their place in sorted order.
        column: The column to play.
        group: The column that tells runs apart.
        time: The column that orders the rows of a run.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> sa.sample(sa.replay(["web", "code", "web"]), 3).tolist()
        [[1, 0, 1]]
    """
    from trainmem.streams.roles import Roles
    from trainmem.streams.sequences import sequences_from
    from trainmem.streams.tables import load_table

    table = load_table(data, Roles((column,) if column else (), group, time))
    try:
        log = sequences_from(table, bins=2)
    except InputError:
        if not table.columns:  # the states were read, so the fault lies elsewhere
            raise
        log = sequences_from(table)
    if lost := log.missing + len(table.gaps):
        raise InputError(f"The log has {lost:,} missing values; fill them in to replay it.")
    values, codes = np.unique(log.states if log.values is None else log.values, return_inverse=True)
    values = values if (values % 1).any() or np.abs(values).max() > 2**53 else values.astype(int)
    tape = codes, np.append(0, np.cumsum(log.run_lengths))
    extent = len(log.run_names), int(log.run_lengths.min())
    return Noise("replayed log", _replay_start, _replay_step, tape, values, 2, extent=extent)


def _replay_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    codes, bounds = table
    index = run % (len(bounds) - 1)
    memory[0], memory[1] = bounds[index], bounds[index + 1] - 1
    return codes[bounds[index]]


def _replay_step(state: int, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> int:
    return table[0][int(min(memory[0] + n + 1, memory[1]))]  # the step after the last is not used


def custom(step: Callable[..., Any], start: Any, *, memory: int = 0) -> Noise:
    """Make noise from a function of your own.

    Args:
        step: `step(z, x, memory, rng)` returns the next Z. It must draw every random number from
            `rng`, a NumPy Generator.
        start: Z(0), a number or a vector.
        memory: The length of an array of zeros that each run has, for `step` to keep things in.

    Returns:
        A noise source, for `simulate`, `predict` and the others.

    Example:
        >>> from trainmem import sa
        >>> halving = sa.custom(lambda z, x, memory, rng: z / 2, 8.0)
        >>> sa.sample(halving, 3).tolist()
        [[8.0, 4.0, 2.0]]
    """
    check_count("memory", memory, 0)
    if not callable(step):
        raise InputError("step must be a function of (z, x, memory, rng).")
    first = floats(start, "start")
    first = first.astype(np.int64) if isinstance(start, int | np.integer) else first
    begin = _custom_vector_start if first.ndim else _custom_start
    return Noise("custom", begin, _custom_step, (first[()],), None, memory, step, reads_x=True)


def _custom_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> Any:
    return table[0]


def _custom_vector_start(x: Point, run: int, memory: Any, table: Any, user: Any, rng: Any) -> Any:
    return table[0].copy()


def _custom_step(state: Any, x: Point, n: int, memory: Any, table: Any, user: Any, rng: Any) -> Any:
    return user(state, x, memory, rng)
