"""The structure of a finite Markov chain, given its transition matrix.

Stationary distributions and absorption use the elimination of Grassmann, Taksar and Heyman (GTH).
It never subtracts, so it stays accurate when a set of states leaks with probability 1e-17.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csgraph, csr_array

NEARLY_CLOSED = 20.0  # steps that a visit must last, on average


@dataclass(frozen=True)
class ClosedClass:
    members: np.ndarray
    stationary: np.ndarray  # over the members
    period: int
    spectral_gap: float


@dataclass(frozen=True)
class Chain:
    """A labelled transition matrix. A row of NaN is a state never seen to move on."""

    matrix: np.ndarray
    labels: Sequence[str]

    @cached_property
    def unresolved(self) -> np.ndarray:
        """States from which every observed way leads to one that has no row."""
        links = self.matrix > 0
        alive, exits = np.ones(len(links), dtype=bool), links.sum(axis=1)
        while (dying := alive & (exits == 0)).any():
            alive &= ~dying
            exits -= links[:, dying].sum(axis=1)
        return np.flatnonzero(~alive)

    @cached_property
    def resolved(self) -> np.ndarray:
        """The matrix without the steps into unresolved states, whose rows are zero."""
        matrix = np.nan_to_num(self.matrix)
        matrix[:, self.unresolved] = 0
        return normalised(matrix)

    @cached_property
    def classes(self) -> list[ClosedClass]:
        closed_classes = []
        for members in communicating_sets(self.resolved, closed=True):
            if self.resolved[members].any():
                block = self.resolved[np.ix_(members, members)]
                period = period_of(block)
                closed_classes.append(
                    ClosedClass(members, stationary(block), period, _gap(block, period))
                )
        return closed_classes

    @cached_property
    def transient(self) -> np.ndarray:
        placed = np.concatenate([self.unresolved, *(c.members for c in self.classes)])
        return np.setdiff1d(np.arange(len(self.matrix)), placed)

    @cached_property
    def absorption(self) -> np.ndarray:
        """The chance of ending in each class (columns) from each state (rows)."""
        chances = absorption(self.resolved, [c.members for c in self.classes], self.transient)
        chances[self.unresolved] = np.nan
        return chances

    @cached_property
    def nearly_closed(self) -> list[tuple[np.ndarray, float]]:
        """Sets that the chain does leave, but slowly, each with the mean length of a visit."""
        nearly_closed_parts = []
        for closed in self.classes:
            flow = (
                closed.stationary[:, None] * self.resolved[np.ix_(closed.members, closed.members)]
            )
            parts = _slow_parts(flow, np.arange(len(flow)))
            if len(parts) > 1:
                nearly_closed_parts += [(closed.members[part], _stay(flow, part)) for part in parts]
        for members in communicating_sets(self.resolved, closed=False):
            block = self.resolved[np.ix_(members, members)]
            leaks = np.delete(self.resolved[members], members, axis=1).sum(axis=1)
            values, vectors = np.linalg.eig(block.T)
            lingering = np.abs(
                vectors[:, np.argmax(values.real)]
            )  # the quasi-stationary distribution
            stay = float(lingering.sum() / (lingering @ leaks))
            if stay >= NEARLY_CLOSED:
                nearly_closed_parts.append((members, stay))
        return sorted(nearly_closed_parts, key=lambda item: item[0][0])

    def names(self, members: np.ndarray) -> list[str]:
        return [self.labels[index] for index in members]

    def to_dict(self) -> dict[str, Any]:
        return {
            "states": list(self.labels),
            "transition_matrix": self.matrix.tolist(),
            "classes": [
                {
                    "states": self.names(closed.members),
                    "stationary": closed.stationary.tolist(),
                    "period": closed.period,
                    "spectral_gap": closed.spectral_gap,
                }
                for closed in self.classes
            ],
            "transient": self.names(self.transient),
            "unresolved": self.names(self.unresolved),
            "absorption": {self.labels[i]: self.absorption[i].tolist() for i in self.transient},
            "nearly_closed": [
                {"states": self.names(members), "escape_time": stay}
                for members, stay in self.nearly_closed
            ],
        }


def normalised(counts: np.ndarray, empty: float = 0.0) -> np.ndarray:
    """Scale the last axis to sum to one, filling with `empty` where it sums to zero."""
    totals = counts.sum(axis=-1, keepdims=True)
    return np.divide(counts, totals, out=np.full(counts.shape, empty), where=totals > 0)


def communicating_sets(matrix: np.ndarray, closed: bool) -> list[np.ndarray]:
    links = matrix > 0
    count, owner = csgraph.connected_components(csr_array(links), connection="strong")
    leaky = set(owner[(links & (owner[:, None] != owner)).any(axis=1)])
    sets = [np.flatnonzero(owner == k) for k in range(count) if (k not in leaky) == closed]
    return sorted(sets, key=lambda members: members[0])


def period_of(block: np.ndarray) -> int:
    level = csgraph.shortest_path(csr_array(block > 0), unweighted=True, indices=0).astype(int)
    sources, targets = np.nonzero(block)
    return int(np.gcd.reduce(level[sources] + 1 - level[targets]))


def _gap(block: np.ndarray, period: int) -> float:
    if period > 1 or len(block) == 1:
        return float(period == 1)
    return float(np.clip(1 - np.sort(np.abs(np.linalg.eigvals(block)))[-2], 0, 1))


def _eliminate(work: np.ndarray, keep: int) -> np.ndarray:
    """Fold states into those before them, last first. Returns each one's chance of leaving."""
    leaving = np.ones(len(work))
    for last in range(len(work) - 1, keep - 1, -1):
        leaving[last] = work[last, :last].sum()
        work[last, :last] /= leaving[last]
        work[:last, :last] += np.outer(work[:last, last], work[last, :last])
    return leaving


def stationary(block: np.ndarray) -> np.ndarray:
    """The stationary distribution of an irreducible chain."""
    work = np.array(block, dtype=float)
    leaving, distribution = _eliminate(work, 1), np.ones(len(work))
    for state in range(1, len(work)):
        distribution[state] = distribution[:state] @ work[:state, state] / leaving[state]
        distribution[: state + 1] /= distribution[
            : state + 1
        ].sum()  # ratios along a long chain would overflow
    return distribution


def absorption(
    matrix: np.ndarray, classes: Sequence[np.ndarray], transient: np.ndarray
) -> np.ndarray:
    count = len(classes)
    chances = np.zeros((len(matrix), count))
    for index, members in enumerate(classes):
        chances[members, index] = 1
    work = np.zeros((count + len(transient),) * 2)
    work[count:] = np.hstack([matrix[transient] @ chances, matrix[np.ix_(transient, transient)]])
    _eliminate(work, count)
    ends = np.eye(len(work), count)
    for state in range(count, len(work)):
        ends[state] = work[state, :state] @ ends[:state]
    chances[transient] = ends[count:]
    return chances


def long_run_variance(
    block: np.ndarray, distribution: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """lim n·Var of the mean of each column of `values`, along an irreducible chain."""
    centred = values - distribution @ values
    summed = np.linalg.lstsq(np.eye(len(block)) - block + distribution, centred)[0]
    return np.maximum(distribution @ (centred * (2 * summed - centred)), 0)


def _stay(flow: np.ndarray, part: np.ndarray) -> float:
    return float(flow[part].sum() / np.delete(flow[part], part, axis=1).sum())


def _slow_parts(flow: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    """Cut along the slowest mode again and again, while both sides hold the chain for long."""
    parts, waiting = [], [part]
    while waiting:
        part = waiting.pop()
        halves = _best_cut(flow, part) if len(part) > 1 else []
        if halves and min(_stay(flow, half) for half in halves) >= NEARLY_CLOSED:
            waiting += halves
        else:
            parts.append(part)
    return parts


def _best_cut(flow: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
    inner = flow[np.ix_(part, part)]
    inner = (inner + inner.T) / 2
    mass = np.maximum(flow[part].sum(axis=1), 1e-300)
    inner += np.diag(mass - inner.sum(axis=1))
    root = np.sqrt(mass)
    operator = inner / np.outer(root, root) - 2 * np.outer(root, root) / mass.sum()
    order = np.argsort(np.linalg.eigh(operator)[1][:, -1] / root)
    beyond = np.cumsum(inner[np.ix_(order, order)][:, ::-1], axis=1)[:, ::-1]
    crossing = np.diagonal(np.cumsum(beyond, axis=0), offset=1)
    lighter = np.minimum(np.cumsum(mass[order])[:-1], np.cumsum(mass[order][::-1])[-2::-1])
    cut = int(np.argmin(crossing / lighter)) + 1
    return [np.sort(part[order[:cut]]), np.sort(part[order[cut:]])]
