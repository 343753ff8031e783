"""One look for every plot, without touching the user's matplotlib settings."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from trainmem.errors import InputError

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#8e5ea2", "#e69f00", "#56b4e9", "#cc79a7", "#666666")
INK, FAINT = "#1c2430", "#8a93a0"
PANEL = (4.8, 3.3)  # inches; two fit side by side on the page, and one is legible on a phone

_SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # users' labels may hold "$"
    "text.usetex": False,
    "font.size": 10,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.hashsalt": "trainmem",
}


_given: ContextVar[Axes | None] = ContextVar("axes", default=None)


class Plot(Figure):
    """A figure that keeps its style whenever it is drawn, and shows itself in a notebook."""

    def draw(self, renderer: Any) -> None:
        with matplotlib.rc_context(_SETTINGS):  # tick labels are only made when drawing
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()


@contextmanager
def drawing_on(axes: Axes | None) -> Iterator[None]:
    """The first `panel` in the block gets the user's axes, if there are any."""
    if not (axes is None or isinstance(axes, Axes)):
        raise InputError(f"ax must be one matplotlib Axes, not {type(axes).__name__}.")
    token = _given.set(axes)
    try:
        yield
    finally:
        _given.reset(token)


@contextmanager
def panel(size: tuple[float, float] = PANEL) -> Iterator[tuple[Figure, Axes]]:
    """Yield a new figure and its axes. Draw inside the block."""
    with matplotlib.rc_context(_SETTINGS):
        if (axes := _given.get()) is None:
            figure: Any = Plot(figsize=size, layout="constrained")
            yield figure, figure.add_subplot()
            return
        _given.set(None)
        figure = axes.figure.figure  # the whole figure, also from within a subfigure
        before = len(figure.legends)
        yield figure, axes
        for legend in figure.legends[before:]:  # the space around the axes is the user's
            legend.remove()
            axes.legend(legend.legend_handles, [text.get_text() for text in legend.get_texts()])


def logarithmic(axes: Axes, which: str) -> None:
    """With ticks as plain numbers: the style turns off the mathtext that the default ones use."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def as_pdf(figure: Figure, file: io.BytesIO, creator: str) -> None:
    """With TrueType fonts, as journals ask for."""
    settings: dict[Any, Any] = {**_SETTINGS, "pdf.fonttype": 42}
    with matplotlib.rc_context(settings):
        figure.savefig(file, format="pdf", metadata={"Creator": creator, "CreationDate": None})


def data_url(figure: Figure) -> str:
    """An SVG with its text as outlines, or as text for the browser if our font lacks a letter."""
    for font_type in ("path", "none"):
        buffer = io.BytesIO()
        settings: dict[Any, Any] = {**_SETTINGS, "svg.fonttype": font_type}
        with matplotlib.rc_context(settings), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        if not any("missing from" in str(warning.message) for warning in caught):
            break
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
