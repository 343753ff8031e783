"""The trend of a series, and the mean of its steady part with an error that allows for memory."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from trainmem.stats.jumps import as_plotted
from trainmem.stats.long_run import LEAST_DF, cluster_error, half_width, mean_error
from trainmem.streams.numeric.trend import LEAST_VALUES, MOST_VALUES, Trend, average_run, trend_of

SHARES = (1.0, 0.5, 0.25)  # of each run, counted from its end
_BENDS = 4  # the degree of a smooth trend
MOST_RUNS = 200  # whose own memory is measured


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """All but `trend` describe the last `steady_share` of each run. NaN means "cannot tell"."""

    trend: Trend
    steady_share: float = 0.0
    steady_rows: int = 0
    mean: float = np.nan
    low: float = np.nan
    high: float = np.nan
    error: float = np.nan
    error_independent: float = np.nan
    autocorrelation_time: float = np.nan  # 1 + 2·Σ ρ(k), within a run
    effective_sample_size: float = np.nan
    runs_differ: bool = False
    around_trend: bool = False  # no part is steady, so the time is of what a smooth trend leaves


def tails(runs: list[np.ndarray], share: float) -> list[np.ndarray]:
    return [run[int(len(run) * (1 - share)) :] for run in runs]


def around_trend(runs: list[np.ndarray]) -> list[np.ndarray]:
    """What a smooth trend leaves of each run, without its steep first quarter."""
    rests = []
    for run in tails(runs[:MOST_RUNS], 0.75):
        curve = as_plotted(run[-MOST_VALUES * 10 :])[0]
        if len(curve) >= LEAST_VALUES:
            time = np.linspace(-1, 1, len(curve))
            rest = curve - np.polynomial.Legendre.fit(time, curve, _BENDS)(time)
            noise = np.median(np.abs(np.diff(rest, 2)))  # a schedule has none
            if noise > max(0.01 * rest.std(), 1e-9 * np.abs(curve).max()):
                rests.append(rest)
    return rests


def memory_around_trend(trend: Trend, runs: list[np.ndarray]) -> Summary:
    """For a log with no steady part. `runs` are its stretches between jumps."""
    rests = around_trend(runs)
    if not rests:
        return Summary(trend)
    time = _within(rests, sum(map(len, rests)))[0]
    # The trend takes slower memory with it, and what it misses would pass for such memory.
    if not time < max(map(len, rests)) / (2 * _BENDS + 2):
        return Summary(trend)
    return Summary(trend, autocorrelation_time=time, around_trend=True)


def summarise(runs: list[np.ndarray]) -> Summary:
    trend = trend_of(average_run(runs))
    for share in SHARES:
        late = tails(runs, share)
        left = trend if share == 1 else trend_of(average_run(late))
        # After a trend, a part is steady only if it could be tested and shows no hint of one.
        if not trend.found or (share < 1 and left.p is not None and left.p > 0.2):
            return _steady(trend, share, late)
    return Summary(trend)


def _steady(trend: Trend, share: float, runs: list[np.ndarray]) -> Summary:
    values = np.concatenate(runs)
    count, mean, variance = len(values), float(values.mean()), float(values.var())
    if values.min() == values.max():
        return Summary(trend, share, count, mean, error_independent=0.0)
    time, error, df, half = _within(runs, count)
    differ = False
    if len(runs) > 1:
        sizes = np.array([len(run) for run in runs])
        between, freedom = cluster_error(np.array([run.sum() for run in runs]), sizes)
        differ = bool(between**2 > error**2 * special.fdtri(freedom, df, 0.99))
        # Runs may differ by less than can be seen, so the interval is always at least theirs.
        half = float(np.fmax(half, half_width(between, freedom)))
        error = between if differ or np.isnan(error) else error
    size = variance / error**2 if error else np.nan
    numbers = mean - half, mean + half, error, (variance / count) ** 0.5, time, size
    return Summary(trend, share, count, mean, *numbers, differ)


def _within(runs: list[np.ndarray], count: int) -> tuple[float, float, float, float]:
    """The autocorrelation time, and the error of the mean if runs share one level.

    With the error come its degrees of freedom and the half-width of its interval.
    """
    long = [run for run in runs if len(run) >= LEAST_VALUES and run.min() < run.max()]
    if 2 * sum(map(len, long)) < count:
        return (np.nan,) * 4
    long = long[:: -(-len(long) // MOST_RUNS)]
    sizes = np.array([len(run) for run in long])
    errors, dfs, halves = np.array([mean_error(run) for run in long]).T
    if np.median(dfs) < LEAST_DF:
        return (np.nan,) * 4
    long_run = float(np.average(sizes * errors**2, weights=sizes))
    time = long_run / float(np.average([run.var() for run in long], weights=sizes))
    error, df = (long_run / count) ** 0.5, float(dfs.sum())
    return time, error, df, float(halves[0]) if len(runs) == 1 else half_width(error, df)
