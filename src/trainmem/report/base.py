"""The base of every result: how it prints, plots and becomes a page."""

import html
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmem.errors import InputError
from trainmem.report.page import PAGE_FILE, Finding, Page, Section, findings_text, listing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class BaseResult(ABC):
    """A subclass gives its findings, its evidence and its JSON. The text and the page follow."""

    title: str

    def _title(self) -> str:
        return self.title

    @abstractmethod
    def _findings_and_cautions(self) -> tuple[Sequence[Finding], Sequence[str]]: ...

    @abstractmethod
    def sections(self) -> list[Section]:
        """The evidence that the page shows below the findings."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` prints them."""

    def _footer(self) -> str:
        """What the terminal shows below the findings, with the line breaks before it."""
        return ""

    def _page_settings(self) -> Mapping[str, object]:
        return {}

    def page(self) -> Page:
        findings, cautions = self._findings_and_cautions()
        settings = {name: listing(value) for name, value in self._page_settings().items()}
        return Page(self._title(), findings, cautions, self.sections(), settings)

    def report(self, path: str | Path = PAGE_FILE) -> Path:
        """Write the self-contained page to a file, or into a folder."""
        return self.page().write(path)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the page's first figure.

        Args:
            ax: The matplotlib axes to draw on. By default those of a new figure.

        Returns:
            The figure that holds the axes.
        """
        from trainmem.report.style import drawing_on

        with drawing_on(ax):
            return self._figure()

    def _figure(self) -> "Figure":
        """It must be the first that is drawn."""
        for section in self.sections():
            for figure, _ in section.figures:
                return figure
        raise InputError("This result has no figure; print it, or call report().")

    def __repr__(self) -> str:
        return findings_text(*self._findings_and_cautions()) + self._footer()

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the page's style and the notebook's stay apart.
        page = html.escape(self.page().html())
        return f'<iframe srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'
