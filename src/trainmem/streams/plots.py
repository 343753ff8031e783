"""Plots of a stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from trainmem.report.style import COLOURS, FAINT, INK, panel
from trainmem.streams.chain import Chain
from trainmem.streams.error_bars import ErrorBar

MOST_NODES, MOST_EDGES = 24, 90


def short(label: str, width: int = 16) -> str:
    return label if len(label) <= width else f"{label[: width - 1]}…"


def _by_class(chain: Chain) -> list[tuple[str, str, np.ndarray]]:
    groups = [
        (f"class {index + 1}", COLOURS[index % 7], closed.members)
        for index, closed in enumerate(chain.classes)
    ]
    groups += [("transient", FAINT, chain.transient), ("unresolved", "#d5d9df", chain.unresolved)]
    return [group for group in groups if len(group[2])]


def transition_graph(chain: Chain, visits: np.ndarray) -> Figure:
    """The most visited states on a ring, class by class. Wider arrows are likelier steps."""
    shown = np.argsort(-visits, kind="stable")[:MOST_NODES]
    groups = [(n, colour, m[np.isin(m, shown)]) for n, colour, m in _by_class(chain)]
    groups = [group for group in groups if len(group[2])]
    nodes = np.concatenate([members for _, _, members in groups])
    colours = [colour for _, colour, members in groups for _ in members]
    slots = np.arange(len(nodes)) + 0.7 * np.repeat(range(len(groups)), [len(g[2]) for g in groups])
    angles = np.pi - 2 * np.pi * slots / (len(nodes) + (0.7 * len(groups) if groups[1:] else 0))
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    matrix = np.nan_to_num(chain.matrix[np.ix_(nodes, nodes)])
    with panel((4.8, 4.4)) as (figure, axes):
        for edge in np.argsort(-matrix, axis=None)[: min(MOST_EDGES, np.count_nonzero(matrix))]:
            source, target = divmod(int(edge), len(nodes))
            _draw_edge(
                axes, places[source], places[target], matrix[source, target], colours[source]
            )
        for name, colour, members in groups:
            named = len(groups) <= 8 or not name.startswith("class")
            member_places = places[np.isin(nodes, members)]
            axes.scatter(
                member_places[:, 0],
                member_places[:, 1],
                s=130,
                color=colour,
                zorder=3,
                label=name if named else None,
            )
        for node, (x, y) in zip(nodes, places, strict=True):
            side = "center" if abs(x) < 0.1 else "left" if x > 0 else "right"
            label = short(chain.labels[node], 12)
            axes.text(1.3 * x, 1.36 * y, label, ha=side, va="center", fontsize=9, color=INK)
        axes.set(xlim=(-1.9, 1.9), ylim=(-1.5, 1.5), aspect="equal")
        axes.set_axis_off()
        part = f": the {len(nodes)} most visited of {len(visits):,} states"
        axes.set_title(f"Transitions{part if len(nodes) < len(visits) else ' by class'}")
        if len(groups) <= 8:
            handles = axes.get_legend_handles_labels()  # not those of the other axes in a figure
            figure.legend(*handles, loc="outside lower center", ncols=4, markerscale=0.7)
    return figure


def _draw_edge(axes: Axes, start: np.ndarray, end: np.ndarray, chance: float, colour: str) -> None:
    look: dict[str, Any] = {"linewidth": 0.6 + 3 * chance, "alpha": 0.35 + 0.6 * chance}
    if (start == end).all():
        axes.add_patch(Circle(tuple(start * 1.14), 0.1, fill=False, color=colour, **look))
        return
    look |= {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=0.15", "shrinkA": 8, "shrinkB": 8}
    axes.add_patch(
        FancyArrowPatch(tuple(start), tuple(end), mutation_scale=12, color=colour, **look)
    )


def matrix_plot(chain: Chain) -> Figure:
    order = np.concatenate([members for _, _, members in _by_class(chain)])
    with panel((4.8, 4.4)) as (figure, axes):
        image = axes.imshow(chain.matrix[np.ix_(order, order)], cmap="Blues", vmin=0)
        figure.colorbar(image, ax=axes, shrink=0.7, label="probability")
        ticks = np.arange(0, len(order), -(-len(order) // 16))
        labels = [short(label, 12) for label in chain.names(order[ticks])]
        axes.set_xticks(ticks, labels, rotation=90 if max(map(len, labels)) > 2 else 0)
        axes.set_yticks(ticks, labels)
        axes.set(xlabel="to", ylabel="from", title="The mimic")
    return figure


def drift_plot(shares: np.ndarray, labels: Sequence[str]) -> Figure:
    with panel() as (figure, axes):
        middle = 100 * (np.arange(len(shares)) + 0.5) / len(shares)
        states = np.sort(np.argsort(-np.ptp(shares, axis=0))[:6])
        lines = axes.plot(middle, shares[:, states], marker="o", markersize=3)
        axes.set(
            xlabel="percent of the steps, early to late",
            ylabel="share of steps",
            xlim=(0, 100),
            ylim=(0, None),
        )
        axes.set_title("States over time")
        figure.legend(lines, [short(labels[state]) for state in states], loc="outside right upper")
    return figure


def runs_plot(shares: Sequence[np.ndarray], label: str) -> Figure:
    """A histogram of one state's share in each run, with a colour for each component."""
    with panel() as (figure, axes):
        names = [f"component {index + 1}" for index in range(len(shares))]
        axes.hist(list(shares), bins=25, stacked=True, label=names)
        axes.set(xlabel=f"share of {short(label)} in a run", ylabel="runs", title="Run by run")
        if 1 < len(shares) <= 8:
            axes.legend()
    return figure


def error_bar_plot(bars: Sequence[ErrorBar]) -> Figure:
    with panel() as (figure, axes):
        rows = np.arange(len(bars))
        mimic = [bar.error_mimic / bar.error_independent for bar in bars]
        axes.barh(rows - 0.2, [bar.times_independent for bar in bars], 0.4, label="the data")
        axes.barh(rows + 0.2, mimic, 0.4, label="the mimic")
        axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="independence")
        axes.set_yticks(rows, [short(bar.quantity, 22) for bar in bars])
        axes.invert_yaxis()
        axes.set(xlabel="error bar, relative to independence", title="Error bars")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
