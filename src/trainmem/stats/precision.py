"""How many seeds and repeats reach a target precision at the least cost, judging by a pilot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

MAX_SEEDS, MAX_REPEATS = 200, 4096


class Design(NamedTuple):
    seeds: int
    repeats: int
    half_width: float  # expected; above the target only if no design within the limits reaches it


def variance_components(pilot: Sequence[np.ndarray]) -> tuple[float, float]:
    """Between seeds and within them, by one-way ANOVA, from each seed's repeats."""
    within = float(np.mean([repeats.var(ddof=1) for repeats in pilot]))
    blur = within * float(np.mean([1 / len(repeats) for repeats in pilot]))
    between = float(np.var([repeats.mean() for repeats in pilot], ddof=1)) - blur
    # A small pilot cannot tell a little from none, and planning for none buys too few seeds.
    return max(between, blur / 4), within


def design(
    pilot: Sequence[np.ndarray], target: float, seed_cost: float, repeat_cost: float
) -> Design:
    """The cheapest design that contains the pilot and whose t interval is narrow enough.

    The counts are fixed here, once. Going on until the interval looks narrow would stop on
    chance underestimates of the variance, and cost coverage.
    """
    between, within = variance_components(pilot)
    seeds = np.arange(len(pilot), max(MAX_SEEDS, len(pilot)) + 1)[:, None]
    repeats = _repeat_counts(max(map(len, pilot)))[None, :]
    widths = stdtrit(seeds - 1, 0.975) * np.sqrt((between + within / repeats) / seeds)
    costs = np.where(widths <= target, seeds * (seed_cost + repeats * repeat_cost), np.inf)
    best = costs.argmin() if np.isfinite(costs).any() else widths.argmin()
    row, column = np.unravel_index(best, costs.shape)
    return Design(int(seeds[row, 0]), int(repeats[0, column]), float(widths[row, column]))


def design_for_one_model(pilot: np.ndarray, target: float, seeds: int) -> Design:
    """The repeats are the units here, and each of `seeds` adds its own."""
    repeats = _repeat_counts(-(-len(pilot) // seeds))
    widths = stdtrit(seeds * repeats - 1, 0.975) * pilot.std(ddof=1) / np.sqrt(seeds * repeats)
    best = int((widths <= target).argmax() if (widths <= target).any() else widths.argmin())
    return Design(seeds, int(repeats[best]), float(widths[best]))


def _repeat_counts(pilot: int) -> np.ndarray:
    # Steps of 16, so that a batched engine is never started for a handful of repeats.
    return np.arange(pilot, max(MAX_REPEATS, pilot) + 1, 16)
