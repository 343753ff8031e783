"""Sequences with known distributions, drawn the slow and obvious way."""

import numpy as np

from trainmem.streams.mimic import transition_counts
from trainmem.streams.roles import Roles
from trainmem.streams.sequences import Sequences, sequences_from
from trainmem.streams.tables import load_table

LAG_COPY = np.array([[0.9, 0.1, 0, 0], [0, 0, 0.9, 0.1], [0.1, 0.9, 0, 0], [0, 0, 0.1, 0.9]])
KINDS = {
    "dense": lambda rng: rng.dirichlet(np.full(3, 5.0), 3),
    "sticky": lambda rng: 0.92 * np.eye(8) + 0.08 * rng.dirichlet(np.ones(8), 8),
    "rare": lambda rng: rng.dirichlet([20, 20, 20, 0.5, 0.5, 0.2], 6),
}


def walk(matrix, runs, steps, rng, start=None):
    edges = np.cumsum(matrix, axis=1)[:, :-1]
    states = [rng.integers(len(edges), size=runs) if start is None else np.full(runs, start)]
    for uniform in rng.random((steps - 1, runs, 1)):
        states.append((uniform > edges[states[-1]]).sum(axis=1))
    return np.transpose(states)


def lag_copy(runs, steps, rng):
    return walk(LAG_COPY, runs, steps, rng) % 2


def coins(chances, steps, rng):
    return (rng.random((len(chances), steps)) < np.asarray(chances)[:, None]).astype(int)


def log_of(data) -> Sequences:
    return sequences_from(load_table(data, Roles()))


def read(data, column=(), bins=None, missing=(), **roles):
    return sequences_from(load_table(data, Roles(column, **roles)), bins, missing)


def pairs(log):
    counts = transition_counts(log)
    return {(log.labels[i], log.labels[j]): counts[i, j] for i, j in np.argwhere(counts)}


def saved(folder, content, name="log.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name
