"""The picture of what a run learns in each regime, and forgets after it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def forgetting_plot(
    losses: pd.DataFrame, stretches: Sequence[Mapping[str, Any]], reshuffled: pd.Series
) -> "Figure":
    """`losses` has a column for each regime, by update."""
    from trainmem.report.style import COLOURS, panel

    colours = dict(zip(losses, COLOURS, strict=False))
    first, last = losses.index[0], losses.index[-1]
    with panel() as (figure, axes):
        for stretch in stretches:
            if colour := colours.get(stretch["name"]):
                start, end = stretch["first"] - 1, stretch["last"]
                axes.axvspan(start, end, color=colour, alpha=0.1, linewidth=0)
        for name, colour in colours.items():
            axes.plot(losses[name], color=colour, label=name)
            axes.plot(
                last + 0.025 * (last - first), reshuffled[name], "D", color=colour, markersize=5
            )
        axes.set(title="The loss on each regime's rows", xlabel="update", ylabel="loss")
        axes.set_xlim(first, last + 0.05 * (last - first))
        figure.legend(loc="outside lower center", ncols=min(4, len(colours)))
    return figure
