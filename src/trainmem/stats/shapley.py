"""Shapley values from the worth of coalitions: exact, or from sampled orders of the players."""

import math
from itertools import product

import numpy as np


def all_coalitions(players: int) -> np.ndarray:
    """Membership as (2ⁿ, n) booleans, the empty coalition first and the full one last."""
    return np.array(list(product((False, True), repeat=players))).reshape(2**players, players)


def exact(worth: np.ndarray) -> np.ndarray:
    """From the worth of `all_coalitions`, along the first axis, to one share for each player."""
    players = int(math.log2(len(worth)))
    members = all_coalitions(players)
    shares = []
    for player in range(players):
        inside = members[:, player]
        # Both halves are in the same order, so they pair each coalition with itself plus one.
        others = members[~inside].sum(axis=1)
        weights = np.array([1 / (players * math.comb(players - 1, size)) for size in others])
        shares.append(weights @ (worth[inside] - worth[~inside]))
    return np.array(shares)


def sampled_ranks(players: int, pairs: int, rng: np.random.Generator) -> np.ndarray:
    """Each player's place in (2·pairs) orders. Every second order reverses the one before."""
    forward = np.array([rng.permutation(players) for _ in range(pairs)])
    return np.stack([forward, players - 1 - forward], axis=1).reshape(2 * pairs, players)


def from_orders(worth: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shares and their standard errors. `worth[i, j]` is that of order i's first j players."""
    gains = np.take_along_axis(np.diff(worth, axis=1), ranks, axis=1)
    by_pair = (gains[::2] + gains[1::2]) / 2
    return by_pair.mean(axis=0), by_pair.std(axis=0, ddof=1) / math.sqrt(len(by_pair))
