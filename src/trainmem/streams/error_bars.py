"""The error bar of a mean: from the data, from the mimic, and as if steps were independent."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainmem.stats.long_run import cluster_error, half_width, mean_error
from trainmem.streams.chain import Chain, long_run_variance, normalised
from trainmem.streams.columns import label_numbers
from trainmem.streams.mimic import transition_counts
from trainmem.streams.sequences import Sequences

MOST_STATES, LEAST_ROWS, MANY_RUNS, SHORT_PIECE = 10, 50, 30, 1000


@dataclass(frozen=True)
class ErrorBar:
    """Standard errors of one mean. `low` and `high` are its 95% interval, from the data's own.

    They are NaN where the log is too short for its memory.
    """

    quantity: str
    mean: float
    low: float
    high: float
    error: float
    error_mimic: float
    error_independent: float
    times_mimic: float
    times_independent: float
    df: float
    unit: str


def error_bars(log: Sequences, pooled: Chain, runs_differ: bool) -> list[ErrorBar]:
    """For the numeric value if there is one, and the share of each of the commonest states."""
    if len(log.states) < LEAST_ROWS:
        return []
    by_runs = runs_differ or len(log.run_names) >= MANY_RUNS
    log = log.without_actions()
    visits = np.bincount(log.states, minlength=len(log.labels))
    if log.endings is not None:  # the steps within episodes, without the step that ends them
        pooled = Chain(normalised(transition_counts(log), np.nan), log.labels)
    bars = []
    for name, values in _quantities(log, visits):
        known = ~np.isnan(values) if values.dtype.kind == "f" else np.ones(len(values), bool)
        whole = known.all()
        states, kept = (log.states, values) if whole else (log.states[known], values[known])
        if len(kept) < LEAST_ROWS or kept.min() == kept.max():
            continue
        sizes = log.run_lengths if whole else np.bincount(log.run_of_rows()[known])
        sizes = sizes[sizes > 0]
        clustered = by_runs and len(sizes) > 1
        if clustered:
            sums = np.add.reduceat(kept, np.cumsum(sizes) - sizes, dtype=float)
            error, df = cluster_error(sums, sizes)
            half = half_width(error, df)
        else:
            error, df, half = mean_error(kept)
        mean, variance = float(kept.mean()), float(kept.var())
        effects = np.bincount(states, kept, len(visits)) - mean * np.bincount(
            states, None, len(visits)
        )
        effects /= np.maximum(visits, 1)
        extra = _mimic_covariance(log, pooled, visits / visits.sum(), effects)
        mimic = float(np.sqrt(np.maximum(variance + extra, 0) / len(kept)))
        independent = float(np.sqrt(variance / len(kept)))
        low, high = (
            _share_interval(mean, half) if values.dtype == bool else (mean - half, mean + half)
        )
        times = error / mimic if mimic > 1e-3 * independent else np.nan, error / independent
        unit = "run" if clustered else "step"
        bars.append(ErrorBar(name, mean, low, high, error, mimic, independent, *times, df, unit))
    return bars


def _share_interval(share: float, half: float) -> tuple[float, float]:
    """Wilson's, for the number of independent steps that would give this half-width."""
    pull = half**2 / (share * (1 - share))
    centre, reach = share + pull / 2, float(np.sqrt(half**2 + pull**2 / 4))
    return (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


def _quantities(log: Sequences, visits: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    numbers = label_numbers(log.labels)
    if log.values is not None:
        yield f"mean of {log.value_name}", log.values
    elif numbers is not None:
        yield "mean of the labels", numbers[log.states]
    for state in np.sort(np.argsort(-visits, kind="stable")[:MOST_STATES]):
        if visits[state] >= 10:
            yield f"share of {log.labels[state]}", log.states == state


def _mimic_covariance(
    log: Sequences, chain: Chain, distribution: np.ndarray, effects: np.ndarray
) -> float:
    """What the mimic's correlations add to n·Var of the mean, over runs as long as these."""
    lengths = log.run_lengths if log.endings is None else log.lengths
    if lengths.max() > SHORT_PIECE:
        if len(chain.classes) != 1 or distribution[chain.classes[0].members].sum() < 0.95:
            return np.nan  # the mimic has no one long-run distribution for these data
        members = chain.classes[0].members
        distribution, effects = chain.classes[0].stationary, effects[members]
        whole = long_run_variance(chain.resolved[np.ix_(members, members)], distribution, effects)
        return float(whole - distribution @ (effects - distribution @ effects) ** 2)
    at_least = np.cumsum(np.bincount(lengths)[::-1])[::-1]
    pairs = np.cumsum(at_least[::-1])[::-1][2:]  # pairs of rows of one run, 1, 2, ... steps apart
    ahead, total = effects, 0.0
    for count in pairs:
        ahead = chain.resolved @ ahead
        ahead = ahead - distribution @ ahead
        total += 2 * count * (distribution @ (effects * ahead))
        if np.abs(ahead).max() < 1e-9 * np.abs(effects).max():
            break
    return total / lengths.sum()
