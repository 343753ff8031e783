"""When a rise of the loss within a few dozen updates is a spike, and not the usual jitter."""

from typing import NamedTuple

import numpy as np

from trainmem.stats.jumps import as_plotted, best_split

_CALM = 8  # readings before a rise, whose median is the level that it starts from
# A spike is all of these. Jitter has heavy tails: five of its standard deviations are common.
_TIMES_THE_JITTER = 10
_TIMES_THE_SCATTER = 2  # of the training loss from batch to batch, or nobody would see it
_LEAST_RISE = 0.1  # of the level
_MOST_UNSEEN = 0.5  # of the level
# By how many updates are averaged: the standard errors at which the training loss has jumped.
_JUMP = {1: 7.0, 4: 5.5, 8: 5.0}
_LEAST_CALM = 5
_LEAST_JUMP = 0.03  # of the level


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
    spike = rises(held_out, threshold)
    # If it is still so high that a branch could double its loss unseen, judge by what came before.
    while spike and spike.onset > _LEAST_CALM:
        jitter = _TIMES_THE_JITTER * spread(held_out[: spike.onset])
        lower = max(jitter, _MOST_UNSEEN * abs(spike.level))
        if lower >= spike.threshold:
            break
        spike = rises(held_out, lower)
    return spike


def find_jump(training: np.ndarray, *, lasting: bool = False) -> Spike | None:
    """The first jump of the training loss, whose reading i + 1 is that of update i.

    NaN stands for an update that was left out. A `lasting` jump is one of several updates.
    """
    played = np.flatnonzero(~np.isnan(training))
    values = training[played]
    finite = np.isfinite(values)
    if finite.sum() <= _LEAST_CALM:
        return None
    curve = np.full(len(values), np.inf)
    curve[finite], is_logarithm = as_plotted(values[finite])
    steps = np.abs(np.diff(curve[finite]))
    noise = float(np.sqrt(np.mean(steps[steps <= 4 * np.median(steps)] ** 2) / 2))
    scores = np.zeros(len(curve))
    for at in range(_LEAST_CALM, len(curve)):
        calm = curve[max(0, at - 2 * _CALM) : at]
        level = float(np.median(calm))
        least = _LEAST_JUMP * (1 if is_logarithm else abs(level))
        for width, needed in _JUMP.items():
            after = curve[at : at + width]
            if len(after) == width and (width > 1 or not lasting) and np.isfinite(level):
                error = noise * np.sqrt(1 / width + 1 / len(calm))
                # A mean places the onset best, and the median says that it is no single value.
                height = min(after.mean(), np.median(after) + error) - level
                scores[at] = max(scores[at], height / max(needed * error, least, 1e-300))
    if not (scores > 1).any():
        return None
    first = int((scores > 1).argmax())
    level = float(np.median(curve[max(0, first - 2 * _CALM) : first]))
    near = np.minimum(curve[first : first + _CALM + 4], curve[finite].max() + 10 * noise)
    onset = first + best_split(near[: near.argmax() + 1], (level + near.max()) / 2)
    peak = onset + int(values[onset:].argmax())
    level = float(np.median(values[max(0, onset - 2 * _CALM) : onset]))
    reading, top = int(played[onset]) + 1, int(played[peak]) + 1
    height = float(values[peak] - level)
    return Spike(reading, reading, top, level, height, float(np.median(values[onset:][:4])) - level)


def outlying(values: np.ndarray, calm: int) -> np.ndarray:
    """How far each is above the first `calm` of them, in logarithms and robust deviations."""
    logs = np.log(np.maximum(np.abs(np.nan_to_num(values, nan=1e30, posinf=1e30)), 1e-30))
    usual = logs[: max(calm, 3)]
    deviation = max(1.48 * float(np.median(np.abs(usual - np.median(usual)))), 0.1)
    return np.asarray((logs - np.median(usual)) / deviation)
