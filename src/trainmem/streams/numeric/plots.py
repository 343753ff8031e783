"""Plots of a numeric log."""

import numpy as np
from matplotlib.figure import Figure
from scipy import signal

from trainmem.report.style import COLOURS, FAINT, INK, logarithmic, panel
from trainmem.streams.numeric.reading import Series
from trainmem.streams.numeric.summary import Summary
from trainmem.streams.numeric.trend import block_means
from trainmem.streams.plots import short

MOST_RUNS, MOST_POINTS = 8, 400


def values_plot(series: Series, summary: Summary) -> Figure:
    shown = series.runs[:MOST_RUNS]
    longest = max(map(len, shown))
    with panel() as (figure, axes):
        for run, times in zip(shown, series.times, strict=False):
            steps = block_means(times.astype(float), MOST_POINTS)
            axes.plot(steps, block_means(run, MOST_POINTS), color=COLOURS[0], lw=0.7, alpha=0.6)
        if np.isfinite(summary.low):
            times = max(series.times[:MOST_RUNS], key=len)
            span = times[int(longest * (1 - summary.steady_share))], times[-1]
            axes.plot(span, [summary.mean] * 2, color=INK, label="mean of the steady part")
            axes.fill_between(span, summary.low, summary.high, color=COLOURS[1], alpha=0.3, lw=0)
        # Local means would flatten a spike.
        marked = [event for event in series.events if event.peak and event.run < MOST_RUNS]
        for marker, label, is_drop in (("^", "peak, at its start", False), ("v", "drop", True)):
            if points := [(e.step, e.peak) for e in marked if (e.kind == "drop") == is_drop]:
                axes.plot(*zip(*points, strict=True), marker, color=COLOURS[1], label=label)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        drawn = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
        if 0 < 10 * drawn.min() < drawn.max():
            logarithmic(axes, "y")
        title = "Over time" if longest <= MOST_POINTS else "Over time, as local means"
        name = "value" if series.name == "state" else short(series.name, 40)
        axes.set(title=title, xlabel=short(series.time_name or "logged values", 40), ylabel=name)
    return figure


def correlation_plot(runs: list[np.ndarray], time: float) -> Figure:
    runs = sorted(runs, key=len)[-MOST_RUNS:]
    lags = min(int(max(20, 4 * time)), len(runs[-1]) // 4)
    sums = np.zeros(lags + 1)
    for run in runs:
        centred = run[-1_000_000:] - run.mean()
        products = signal.correlate(centred, centred)[len(centred) - 1 :][: lags + 1]
        sums[: len(products)] += products
    with panel() as (figure, axes):
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.plot(sums / sums[0], marker="o" if lags <= 40 else None, markersize=3)
        axes.locator_params(axis="x", integer=True)
        axes.set(title="Autocorrelation", xlabel="logged values apart", ylabel="correlation")
    return figure
