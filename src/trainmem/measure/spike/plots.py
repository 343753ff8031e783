"""The curves of a spike, and of its remedies."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainmem.measure.spike.names import AS_IT_IS
from trainmem.report.style import FAINT, INK, PANEL, logarithmic, panel

_SIGNS = {"loss": "Training loss", "gradient_norm": "Gradient's norm", "rate": "Learning rate"}


def remedies_plot(
    courses: Mapping[str, pd.DataFrame], column: str, best: str | None, marks: Sequence[int]
) -> Figure:
    curves = {name: _finite(course[column]) for name, course in courses.items()}
    with panel((PANEL[0], PANEL[1] + 0.4 + 0.11 * len(curves))) as (figure, axes):
        for name, curve in curves.items():
            is_main = name in (AS_IT_IS, best)
            width = (2.2 if is_main else 1) / (2 if column == "loss" else 1)
            colour = INK if name == AS_IT_IS else None
            axes.plot(curve, label=name, linewidth=width, zorder=2 + is_main, color=colour)
        # A remedy that blows up would flatten the spike itself.
        every = pd.concat(curves.values())
        _scale(axes, every.min(), min(every.max(), 10 * abs(curves[AS_IT_IS].max())), marks)
        name = "training loss" if column == "loss" else "held-out loss"
        axes.set(ylabel=name, title="The spike and its remedies")
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def sign_plots(original: pd.DataFrame, marks: Sequence[int]) -> list[Figure]:
    figures = []
    for column, title in _SIGNS.items():
        if len(curve := _finite(original[column])):
            with panel() as (figure, axes):
                axes.plot(curve, color=INK, linewidth=1.2)
                _scale(axes, curve.min(), curve.max(), marks)
                axes.set(title=title)
            figures.append(figure)
    return figures


def _finite(curve: pd.Series) -> pd.Series:
    return curve[np.isfinite(curve)]


def _scale(axes: Axes, low: float, high: float, marks: Sequence[int]) -> None:
    if 0 < 5 * low < high:
        axes.set_ylim(low / 1.2, high * 1.2)
        logarithmic(axes, "y")
    elif high > low:
        axes.set_ylim(low - (high - low) / 10, high + (high - low) / 10)
    for update in marks:
        axes.axvline(update, color=FAINT, linestyle=":")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="update")
