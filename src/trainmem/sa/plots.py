"""Plots of iterations, from plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainmem.report.style import COLOURS, INK, logarithmic, panel
from trainmem.sa.results import Figures

SHOWN_RUNS = 25
Runs = Mapping[str, np.ndarray]  # by name: [run, step, coordinate], NaN once diverged
Curves = Sequence[np.ndarray]  # each [row, coordinate]


def path_figures(
    runs: Runs,
    steps: np.ndarray,
    odes: Curves = (),
    limits: Curves = (),
    continuum: np.ndarray | None = None,
) -> Figures:
    """A limit is one row for a point, or many for a cycle. `continuum` is a sample of limits."""
    width = max((path.shape[-1] for path in (*runs.values(), *odes)), default=1)
    figures = [(_paths(runs, steps, odes, width), f"Up to {SHOWN_RUNS} runs, and each limit ODE.")]
    if width == 2:
        figures.append((_plane(runs, limits), "Where the runs end, in the plane."))
    elif runs:
        figures.append((_ends(runs, limits, continuum, width), "Where all the runs end."))
    return figures


def _legend(figure: Figure, axes: Axes) -> None:
    named = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    legend = figure.legend(named.values(), named.keys(), loc="outside lower center", ncols=3)
    for handle in filter(None, legend.legend_handles):
        handle.set_alpha(1)


def _paths(runs: Runs, steps: np.ndarray, odes: Curves, width: int) -> Figure:
    with panel() as (figure, axes):
        for colour, (name, points) in zip(COLOURS, runs.items(), strict=False):
            shown = points[:SHOWN_RUNS, 1:, 0].T
            above = 2.1 if name == "true noise" else 2
            look: dict[str, Any] = {
                "color": colour,
                "alpha": 0.35,
                "linewidth": 0.8,
                "zorder": above,
            }
            axes.plot(steps[1:], shown, label=[name] * shown.shape[1], **look)
        for path in odes:
            axes.plot(steps[1:], path[1:, 0], "--", color=INK, label="ODE", zorder=3)
        logarithmic(axes, "x")
        axes.set(xlabel="step", ylabel="x" if width == 1 else "x[0]", title="Paths")
        _legend(figure, axes)
    return figure


def _ends(runs: Runs, limits: Curves, continuum: np.ndarray | None, width: int) -> Figure:
    ends = {name: points[np.isfinite(points[:, -1, 0]), -1, 0] for name, points in runs.items()}
    everything = np.concatenate(list(ends.values()))
    spread = len(everything) and np.ptp(everything) > 1e-9 * np.abs(everything).max()
    bins = np.histogram_bin_edges(everything if spread else everything[:1], 40).tolist()
    with panel() as (figure, axes):
        for name, values in ends.items():
            axes.hist(values, bins, alpha=0.6, label=name)
        for limit in limits:
            if len(limit) == 1:
                axes.axvline(limit[0, 0], color=INK, linestyle="--", label="predicted")
        if continuum is not None:
            spots = continuum[:, 0]
            weights = np.full(len(spots), len(ends["true noise"]) / len(spots))
            axes.hist(spots, bins, weights=weights, histtype="step", color=INK, label="predicted")
        axes.set(xlabel="final x" if width == 1 else "final x[0]", ylabel="runs", title="Ends")
        _legend(figure, axes)
    return figure


def _plane(runs: Runs, limits: Curves) -> Figure:
    with panel() as (figure, axes):
        for name, points in runs.items():
            axes.scatter(points[:500, -1, 0], points[:500, -1, 1], s=9, alpha=0.5, label=name)
        for limit in limits:
            axes.plot(*limit.T, "x" if len(limit) == 1 else "--", color=INK, label="predicted")
        axes.set(xlabel="x[0]", ylabel="x[1]", title="Ends")
        _legend(figure, axes)
    return figure


def lines(
    x: Any,
    series: Mapping[str, Any],
    title: str,
    xlabel: str,
    ylabel: str,
    log: str = "",
    predicted: Sequence[Any] = (),
) -> Figure:
    """Observed series in colour, and predicted ones dashed. `log` names the logarithmic axes."""
    with panel() as (figure, axes):
        for name, values in series.items():
            if np.isfinite(values).any():
                axes.plot(x, values, marker="o" if len(x) <= 30 else None, markersize=4, label=name)
        for values in predicted:
            axes.plot(x, np.broadcast_to(values, len(x)), "--", color=INK, lw=1, label="predicted")
        positive = not any((np.asarray(values) <= 0).any() for values in series.values())
        logarithmic(axes, log if positive else log.replace("y", ""))
        axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
        _legend(figure, axes)
    return figure


def bars(labels: Sequence[str], series: Mapping[str, Any], title: str, unit: str) -> Figure:
    """Several numbers for each label, side by side."""
    with panel() as (figure, axes):
        rows, height = np.arange(len(labels)), 0.8 / len(series)
        for index, (name, values) in enumerate(series.items()):
            axes.barh(rows - 0.4 + (index + 0.5) * height, values, height, label=name)
        axes.set_yticks(rows, labels)
        axes.invert_yaxis()
        axes.axvline(0, color=INK, linewidth=0.8)
        axes.set(title=title, xlabel=unit)
        _legend(figure, axes)
    return figure
