"""How fast a curve falls."""

import math
from typing import NamedTuple

import numpy as np

from trainmem.stats.intervals import bootstrap_t

REACH = 1.25  # half-lives that the fit spans: longer is steadier, but less true to a bent curve
CLEAR = 0.25  # the largest error of the fall over that span, as a share of it
MISFIT = 0.15  # in the logarithm, beyond which a curve does not count as exponential
LEAST_TAIL = 0.02  # of the start; less is not worth a second time scale
SLOWER = 2.5  # times the first half-life, from which a tail counts as one


class Decay(NamedTuple):
    half_life: float  # infinite if past the last lag
    low: float = math.nan
    high: float = math.nan
    # "exponential"; "bent" if it is so only at first; "other" if not even there. Only the first
    # has an interval, since only there did it cover in benchmarks/measurement_calibration.py.
    shape: str = "exponential"


def decay(curves: np.ndarray, level: float = 0.95) -> Decay:
    """The half-life of the mean of independent curves, given as rows, with its interval.

    Noise makes a curve cross half of its start too early, so an exponential is fitted. Where none
    fits, the crossing counts if the curve stays below it, and else there is no half-life.
    """
    mean = curves.mean(axis=0)
    if len(mean) < 2:
        return Decay(math.inf)
    span = _span(mean)
    if not _fits(curves[:, :span]):
        crossing = half_life(mean)
        stays = math.isinf(crossing) or (mean[np.arange(len(mean)) > crossing] <= mean[0] / 2).all()
        return Decay(crossing if stays else math.nan, shape="other")
    rate = bootstrap_t(curves, lambda curve: _rate(curve[: _span(curve)]), level)
    life, low, high = (
        math.inf if decay_rate <= 0 else math.log(2) / decay_rate
        for decay_rate in (rate.mean, rate.high, rate.low)
    )
    life = life if life <= len(mean) - 1 else math.inf
    return Decay(life, low, high) if _fits(curves[:, : 4 * span]) else Decay(life, shape="bent")


def fitted_half_life(curve: np.ndarray) -> float:
    rate = _rate(curve[: _span(curve)])
    return math.log(2) / rate if rate > 0 else math.inf


class Tail(NamedTuple):
    share_left: float
    fast: float  # half-lives
    slow: float | None = None  # infinite if the tail does not fall


def tail_of(curves: np.ndarray, life: float, floor: float) -> Tail:
    """Does the mean curve's end fade far more slowly than its start, of the given half-life?"""
    mean = curves.mean(axis=0)
    lags = np.arange(len(mean))
    late = lags[len(lags) * 2 // 3 :]
    share = float(mean[-max(1, len(late) // 4) :].mean() / mean[0])
    if len(late) < 4 or not (mean[late] > 2 * floor).all():
        return Tail(share, life)
    rate = _rate(mean[late])
    is_left = share > max(LEAST_TAIL, 2 * 0.5 ** (lags[-1] / life))
    if not is_left or rate * life > math.log(2) / SLOWER:
        return Tail(share, life)
    slow = mean[late].mean() * np.exp(-max(rate, 0) * (lags - late.mean()))
    fast = half_life(np.maximum(mean - slow, 0))
    return Tail(
        share, fast if math.isfinite(fast) else life, math.log(2) / rate if rate > 0 else math.inf
    )


def _span(curve: np.ndarray) -> int:
    """The fewest first lags that span `REACH` of their own half-lives, if the curve stays down."""
    if len(curve) < 2 or not curve[0] > 0:
        return len(curve)
    logs, lags = np.log(np.maximum(curve, curve[0] * 1e-30)), np.arange(len(curve))
    count, sums = lags[1:] + 1.0, np.cumsum(logs)[1:]
    slopes = (np.cumsum(lags * logs)[1:] - sums * (count - 1) / 2) / (count * (count**2 - 1) / 12)
    starts = sums / count - slopes * (count - 1) / 2
    roughness = _roughness(logs)
    for index in np.flatnonzero(-slopes * (count - 1) >= REACH * math.log(2)):
        span = int(index) + 2
        after = logs[span : 2 * span + 8]
        clear = roughness * math.sqrt(12 / span) < CLEAR * REACH * math.log(2)
        if not len(after) or (clear and after.mean() <= starts[index] - math.log(2)):
            return span
    return len(curve)


def _roughness(logs: np.ndarray) -> float:
    """The standard deviation of noise that is independent from lag to lag."""
    return float(np.median(np.abs(np.diff(logs, 2)))) / 1.65 if len(logs) > 2 else 0.0


def _rate(curve: np.ndarray) -> float:
    lags = np.arange(len(curve)) - (len(curve) - 1) / 2
    return -float(lags @ np.log(np.maximum(curve, np.finfo(float).tiny)) / (lags @ lags))


def _fits(curves: np.ndarray) -> bool:
    """Whether an exponential leaves little in the mean curve that noise does not explain."""
    if not (curves > 0).all():
        return False

    def residuals(curve: np.ndarray) -> np.ndarray:
        flat = np.log(curve) + _rate(curve) * np.arange(len(curve))
        return flat - flat.mean()

    count, total = len(curves), curves.sum(axis=0)
    noise = _roughness(np.log(total)) ** 2
    if count > 1:
        left_out = [residuals(np.delete(curves, i, axis=0).sum(axis=0)) for i in range(count)]
        noise = (count - 1) * float(np.var(left_out, axis=0).mean())
    return float(np.mean(residuals(total) ** 2)) - 2 * noise <= MISFIT**2


def half_life(influence: np.ndarray) -> float:
    """The first lag at which the curve is down to half its start, interpolating its logarithm.

    Infinite if it never gets there, and NaN if it does not start above zero.
    """
    if not influence[0] > 0:
        return math.nan
    half = influence[0] / 2
    below = np.flatnonzero(influence <= half)
    if not len(below):
        return math.inf
    lag = int(below[0])
    before, after = influence[lag - 1], influence[lag]
    if after == 0:  # no logarithm, and all that is known is that it is gone by this lag
        return float(lag)
    return lag - 1 + math.log(before / half) / math.log(before / after)
