"""The period of a curve that repeats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal

from trainmem.stats.autocovariance import autocovariance
from trainmem.stats.jumps import as_plotted, local_median

_LEAST_VALUES = 100
_MOST_VALUES = 2**20  # the latest of a run, in which a cycle is looked for
_LEAST_CYCLES = 5  # for a line in the spectrum
_FALSE_CYCLE = 1e-4  # the chance of such a line in noise, were its spectrum known
_MOST_PARTS = 32
_FIRST_ECHO, _SECOND_ECHO = 5.0, 3.0  # standard errors, one period later and two


@dataclass(frozen=True)
class Cycle:
    period: float  # in logged values
    neighbours: float  # their correlation, without the trend
    jump: int | None  # the index at which it first jumps up, if it is no smooth wave


def find_cycle(values: np.ndarray, spikes: Sequence[int] = ()) -> Cycle | None:
    """`spikes` are the indices at which some begin."""
    skipped = max(0, len(values) - _MOST_VALUES)
    curve, _ = as_plotted(values[skipped:])
    if len(curve) <= _LEAST_VALUES or not np.diff(curve).std():
        return None
    # The spectrum sees fainter cycles, but the first line of a sawtooth may be an overtone.
    echo, line = _by_echo(curve), _by_spectrum(curve)
    period = _shortest(curve, echo) if echo else _by_spacing(spikes) or line
    if period is None:
        return None
    if line and abs(line / period - 1) < 0.08 and _jump_in_cycle(curve, period) is None:
        period = line  # a smooth wave has a broad echo
    if abs(period - round(period)) * len(curve) / period < max(2, 0.1 * period):
        period = round(period)
    jump, rest = _jump_in_cycle(curve, period), _without_trend(curve, period)
    neighbours = float(np.corrcoef(rest[1:], rest[:-1])[0, 1])
    return Cycle(float(period), neighbours, None if jump is None else skipped + jump)


def _without_trend(curve: np.ndarray, period: float) -> np.ndarray:
    return np.asarray(
        curve - ndimage.uniform_filter1d(curve, max(2, round(period)), mode="nearest")
    )


def _shortest(curve: np.ndarray, period: float) -> float:
    """An echo comes at each multiple of the period. Those have only every so-manyth overtone."""
    cycles = int(len(curve) / period) // 2 * 2
    if cycles < 4:
        return period
    rest = _without_trend(curve, period)[-round(cycles * period) :]
    power = np.abs(np.fft.rfft(rest)) ** 2
    lines = np.arange(cycles, len(power), cycles)
    excess = ndimage.maximum_filter1d(power, 3)[lines] - 2 * power[lines - cycles // 2]
    for parts in range(min(len(lines), _MOST_PARTS), 1, -1):
        first = excess[: 3 * parts]
        if first[parts - 1 :: parts].sum() > 0.75 * max(first.sum(), excess.max()):
            return period / parts
    return period


def _by_spacing(spikes: Sequence[int]) -> float | None:
    gaps = np.diff(spikes)
    if len(gaps) < 2 or np.ptp(gaps) > 0.02 * gaps.mean():
        return None
    return float(gaps.mean())


def _by_echo(curve: np.ndarray) -> float | None:
    """The lag at which the curve's changes come again, at the width that shows it best."""
    best, period, width = _FIRST_ECHO, None, 1
    while 40 * width <= len(curve):
        echo = _echo(curve, width)
        lags = signal.find_peaks(echo[: len(echo) // 2 - width])[0]
        lags = lags[lags >= 4 * width]
        second = ndimage.maximum_filter1d(echo, 3)[2 * lags]
        lags = lags[
            (echo[lags] > _FIRST_ECHO) & (second > np.maximum(_SECOND_ECHO, echo[lags] / 3))
        ]
        if len(lags) and echo[lags].max() > best:
            best = float(echo[lags].max())
            period = _refined(echo, int(lags[echo[lags] > 0.7 * best][0]))
        width *= 2
    return period


def _echo(curve: np.ndarray, width: int) -> np.ndarray:
    """The autocorrelation of changes over `width` values, in standard errors of noise."""
    means = ndimage.uniform_filter1d(curve, width, mode="nearest")
    changes = means[width:] - means[:-width]
    trend = local_median(changes[::width], 41).repeat(width)[: len(changes)]
    changes = changes - trend
    changes = np.clip(changes, *np.quantile(changes, [0.002, 0.998]))
    covariances = autocovariance(changes - changes.mean())
    if covariances[0] < 1e-20:
        return np.zeros(len(covariances))
    correlations = covariances / covariances[0]
    variance = 1 + 2 * (correlations[1 : 3 * width] ** 2).sum()  # Bartlett's formula
    return np.asarray(correlations * np.sqrt(len(changes) / variance))


def _refined(echo: np.ndarray, lag: int) -> float:
    """Later echoes give the period more exactly, and it need not be a whole number."""
    period, cycles = float(lag), 2
    while (cycles + 1) * period < 0.7 * len(echo):
        reach = max(1, round(period / 20))
        low = round(cycles * period) - reach
        near = echo[low : low + 2 * reach + 1]
        if near.max() < _SECOND_ECHO:
            break
        period, cycles = (low + int(near.argmax())) / cycles, 2 * cycles
    return period


def _by_spectrum(curve: np.ndarray) -> float | None:
    """A line in the spectrum of the steps between neighbours, which have next to no trend."""
    steps = np.diff(curve)
    steps = np.clip(steps, *np.quantile(steps, [0.002, 0.998]))
    power = np.abs(np.fft.rfft((steps - steps.mean()) * np.hanning(len(steps)))) ** 2
    # A neighbourhood that is wide on one side only would misjudge a spectrum that slopes.
    usual = np.maximum(local_median(power, 41), local_median(power, 13) / 2) / math.log(2)
    lines = np.flatnonzero(
        power > 2 * math.log(len(power) / _FALSE_CYCLE) * np.maximum(usual, 1e-9 * power.max())
    )
    lines = lines[lines >= _LEAST_CYCLES]
    if not len(lines):
        return None
    near = np.arange(lines[0] - 1, min(lines[0] + 4, len(power)))
    return len(steps) / float(np.average(near, weights=power[near]))


def _jump_in_cycle(curve: np.ndarray, period: float) -> int | None:
    """Where the average cycle makes half of its height within a twentieth of its length."""
    if period < 8:
        return None
    rest = _without_trend(curve, period)
    phases = (np.arange(len(rest)) % period).astype(int)
    shape = np.bincount(phases, rest) / np.bincount(phases)
    width = max(1, round(period / 20))
    ahead = ndimage.uniform_filter1d(shape, width, mode="wrap", origin=-(width // 2))
    rises = ahead - np.roll(ahead, width)
    if rises.max() < np.ptp(ahead) / 2:
        return None
    first = int(rises.argmax())
    return first if first > period / 10 else first + round(period)
