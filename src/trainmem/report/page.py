"""The one self-contained page that every result writes: the finding, then the evidence."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trainmem import __version__
from trainmem.errors import InputError
from trainmem.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Finding:
    """A question, its short answer, and the sentences that support it."""

    question: str
    answer: str
    detail: str = ""  # each line is a paragraph, or code if it is indented
    is_method: bool = False  # then it is not printed, and the page has it folded


@dataclass(frozen=True)
class Section:
    """Evidence under one heading. Each figure comes with its caption."""

    title: str
    text: str = ""
    figures: Sequence[tuple["Figure", str]] = ()
    table: "pd.DataFrame | None" = None
    code: str = ""


@dataclass(frozen=True)
class Page:
    """All strings are plain text: the page escapes them."""

    title: str
    findings: Sequence[Finding]
    cautions: Sequence[str] = ()
    sections: Sequence[Section] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    passed: bool | None = None  # of a result that is a test

    def html(self) -> str:
        # These are slow to import, and printing a result needs none of them.
        import jinja2
        import pandas as pd

        from trainmem.report.style import data_url
        from trainmem.report.tables import cell_text

        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("trainmem.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters.update(cell=cell_text, data_url=data_url)
        templates.tests["numeric"] = pd.api.types.is_numeric_dtype
        return templates.get_template("page.html").render(page=self, version=__version__)

    def write(self, path: str | Path) -> Path:
        """To a file, or as report.html into a folder."""
        file = Path(path)
        if file.is_dir() or not file.suffix:
            check_page(file)
            file = file / PAGE_FILE
        write_atomically(file, self.html())
        return file


def is_page(file: Path) -> bool:
    """Whether trainmem wrote this file."""
    return file.is_file() and b"<footer>Written by trainmem " in file.read_bytes()


def findings_text(findings: Sequence[Finding], cautions: Sequence[str] = ()) -> str:
    """The top of the page, for a terminal."""
    lines = []
    for finding in (finding for finding in findings if not finding.is_method):
        lines.append(_wrapped(f"{finding.question} {finding.answer}", ""))
        lines += [_wrapped(paragraph, "  ") for paragraph in finding.detail.splitlines()]
    lines += [_wrapped(f"Caution: {caution}", "") for caution in cautions]
    return "\n".join(lines)


def _wrapped(text: str, indent: str) -> str:
    if text.startswith(" "):
        return text
    return textwrap.fill(
        text,
        width=100,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def listing(value: object, nested: bool = False) -> str:
    """A setting as text, without Python's brackets and quotes."""
    if isinstance(value, Mapping):
        text = ", ".join(f"{name} {listing(item, True)}" for name, item in value.items())
    elif isinstance(value, list | tuple):
        text = ", ".join(listing(item, True) for item in value)
    else:
        return str(value)
    return f"({text})" if nested else text


def check_page(folder: Path) -> None:
    """Refuse to replace a report.html of the user's."""
    if os.path.lexists(page := folder / PAGE_FILE) and not is_page(page):
        raise InputError(f"{page} was not written by trainmem, and would be replaced; move it.")
