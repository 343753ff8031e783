"""When a rise in the held-out loss is a spike, and not the usual jitter of training."""

from typing import NamedTuple

import numpy as np

_CALM = 8  # readings before a rise, whose median is the level that it starts from
# A spike is all of these. Jitter has heavy tails: five of its standard deviations are common.
_TIMES_THE_JITTER = 10
_TIMES_THE_SCATTER = 2  # of the training loss from batch to batch, or nobody would see it
_LEAST_RISE = 0.1  # of the level


class Spike(NamedTuple):
    onset: int  # the first reading that is clearly up
    crossing: int  # the first that is beyond the threshold
    peak: int
    level: float
    height: float
    threshold: float


def spread(values: np.ndarray) -> float:
    """The standard deviation of steps between neighbours, from the calmest of them."""
    steps = np.abs(np.diff(values[np.isfinite(values)]))
    return float(np.quantile(steps, 0.25)) / 0.319 if len(steps) else 0.0


def rises(curve: np.ndarray, threshold: float) -> Spike | None:
    """The first rise beyond `threshold`. A loss that is not finite has risen without bound."""
    curve = np.where(np.isfinite(curve), curve, np.inf)
    for index in range(1, len(curve)):
        level = min(
            float(np.median(curve[max(0, start - _CALM) : start]))
            for start in range(max(1, index - _CALM), index + 1)
        )
        if curve[index] - level > max(threshold, _LEAST_RISE * abs(level)):
            peak = index + int(curve[index:].argmax())
            onset = index
            while onset > 1 and curve[onset - 1] - level > threshold / 3:
                onset -= 1
            return Spike(onset, index, peak, level, float(curve[peak] - level), threshold)
    return None


def find_spike(held_out: np.ndarray, training: np.ndarray) -> Spike | None:
    """`held_out` has a reading before the first update, and one after each."""
    scatter = _TIMES_THE_SCATTER * spread(training) / np.sqrt(2)
    threshold = max(_TIMES_THE_JITTER * spread(held_out), scatter)
    # A spike that fills the window is in those figures too, so try each calm start by itself.
    for end in range(_CALM, len(held_out) - 1):
        steps = np.diff(held_out[: end + 1])
        calm = _TIMES_THE_JITTER * 2 * float(np.sqrt(np.mean(steps**2)))
        seen = _TIMES_THE_SCATTER * float(np.std(training[:end]))
        if max(calm, seen) < threshold and rises(held_out[: end + 4], max(calm, seen)):
            threshold = max(calm, seen)
            break
    return rises(held_out, threshold)


def outlying(values: np.ndarray, calm: int) -> np.ndarray:
    """How far each is above the first `calm` of them, in logarithms and robust deviations."""
    logs = np.log(np.maximum(np.abs(np.nan_to_num(values, nan=1e30, posinf=1e30)), 1e-30))
    usual = logs[: max(calm, 3)]
    deviation = max(1.48 * float(np.median(np.abs(usual - np.median(usual)))), 0.1)
    return np.asarray((logs - np.median(usual)) / deviation)
