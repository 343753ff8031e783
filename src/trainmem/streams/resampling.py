"""Compiled null distributions for the order test and the shared-distribution test."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

ENOUGH = 100  # draws as extreme as the data, after which p is known to a tenth of itself


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # neither the install nor the home is writable: compile in each process
        return numba.njit(function, nogil=True)


def monte_carlo_p(extreme: int, draws: int) -> float:
    """Valid whether or not sampling stopped early (Besag and Clifford's sequential p-value)."""
    return extreme / draws if extreme >= ENOUGH else (extreme + 1) / (draws + 1)


@_compiled
def shuffle_walks(
    first_edge: np.ndarray,
    target: np.ndarray,
    column: np.ndarray,
    row_reached: np.ndarray,
    weight: np.ndarray,
    threshold: float,
    draws: int,
    rng: np.random.Generator,
) -> tuple[int, int]:
    """Count random walks over the same edges whose Σ weight·count² reaches the threshold.

    Edges are sorted by source, and the last node joins the end of each piece to the start of the
    next. Entering a node by one edge and leaving by another fills the cell `row_reached + column`.
    A walk that uses every edge once is uniform when the last exits from the nodes form a uniform
    spanning tree (Wilson's algorithm) and the other exits are shuffled.
    """
    root = len(first_edge) - 2
    exits, cells = np.arange(len(target)), np.zeros(len(target), np.int64)
    counts, last_exit = np.zeros(len(weight), np.int32), np.zeros(root + 1, np.int64)
    extreme = 0
    for draw in range(draws):
        _spanning_tree(first_edge, target, exits, last_exit, rng)
        for node in range(root):
            low, top = first_edge[node], first_edge[node + 1] - 1
            exits[last_exit[node]], exits[top] = exits[top], exits[last_exit[node]]
            for high in range(top - 1, low, -1):
                other = low + int(rng.random() * (high - low + 1))
                exits[high], exits[other] = exits[other], exits[high]
        unused, node, row, total, filled = first_edge.copy(), root, 0, 0.0, 0
        for _ in range(len(target)):
            edge = exits[unused[node]]
            unused[node] += 1
            if node != root:
                cell = row + column[edge]
                total += weight[cell] * (2 * counts[cell] + 1)
                counts[cell] += 1
                cells[filled] = cell
                filled += 1
            node, row = target[edge], row_reached[edge]
        for index in range(filled):
            counts[cells[index]] = 0
        extreme += total >= threshold
        if extreme == ENOUGH:
            return extreme, draw + 1
    return extreme, draws


@_compiled
def _spanning_tree(
    first_edge: np.ndarray,
    target: np.ndarray,
    exits: np.ndarray,
    last_exit: np.ndarray,
    rng: np.random.Generator,
) -> None:
    joined = np.zeros(len(last_exit), np.bool_)
    joined[-1] = True
    for start in range(len(joined)):
        node = start
        while not joined[node]:
            degree = first_edge[node + 1] - first_edge[node]
            last_exit[node] = first_edge[node] + int(rng.random() * degree)
            node = target[exits[last_exit[node]]]
        node = start
        while not joined[node]:
            joined[node] = True
            node = target[exits[last_exit[node]]]


@_compiled
def redraw_steps(
    first_step: np.ndarray,
    cell: np.ndarray,
    context_reached: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run the pooled chain from each start, by drawing among the steps seen from each context.

    A piece that reaches a context with no step stops there, and its remaining cells are -1.
    """
    drawn = np.full(lengths.sum(), -1, np.int64)
    offset = 0
    for piece in range(len(starts)):
        context = starts[piece]
        for index in range(offset, offset + lengths[piece]):
            degree = first_step[context + 1] - first_step[context]
            if degree == 0:
                break
            step = first_step[context] + int(rng.random() * degree)
            drawn[index], context = cell[step], context_reached[step]
        offset += lengths[piece]
    return drawn


@_compiled
def agreement(cells: np.ndarray, bounds: np.ndarray, context_of: np.ndarray) -> tuple[float, float]:
    """How much more often two steps from one context agree within a run than across all runs.

    Each pair scores 1/p - 1 if both go to a state of pooled chance p, and -1 if they differ. That
    has mean zero under a shared kernel, however visits to the context begin and end. Returns the
    sum over pairs and its nominal variance.
    """
    size = context_of[-1] + 1
    pooled, totals, options = np.zeros(len(context_of)), np.zeros(size), np.zeros(size)
    for cell in cells:
        if cell >= 0:
            options[context_of[cell]] += pooled[cell] == 0
            pooled[cell] += 1
            totals[context_of[cell]] += 1
    seen, visits = np.zeros(len(context_of)), np.zeros(size)
    score = variance = 0.0
    for run in range(len(bounds) - 1):
        for index in range(bounds[run], bounds[run + 1]):
            cell = cells[index]
            if cell >= 0:
                context = context_of[cell]
                score += seen[cell] * totals[context] / pooled[cell] - visits[context]
                variance += visits[context] * (options[context] - 1)
                seen[cell] += 1
                visits[context] += 1
        for index in range(bounds[run], bounds[run + 1]):
            if cells[index] >= 0:
                seen[cells[index]] = visits[context_of[cells[index]]] = 0
    return score, variance
