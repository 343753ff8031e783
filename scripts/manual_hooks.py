"""MkDocs hooks that let the same pages read well in the repository and in the built manual."""

import posixpath
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File

import trainmem

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
OUTSIDE = {"index.md": ROOT / "README.md", "contributing.md": ROOT / "CONTRIBUTING.md"}
REFERENCE = ["api.md", "reference.md", "glossary.md"]
PROJECT = ["architecture.md", "contributing.md"]
MODULES = ["histories", "sa", "lightning", "huggingface"]
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+")
CODE = re.compile(r"(^```.*?^```)", re.DOTALL | re.MULTILINE)


class DoctestExamples(griffe.Extension):
    """Griffe shows `>>>` lines as code only under the heading "Examples"."""

    def on_instance(self, *, obj: griffe.Object, **rest: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_config(config: Any) -> None:
    def pages(pattern: str) -> list[str]:
        return sorted(path.relative_to(DOCS).as_posix() for path in DOCS.glob(pattern))

    config.nav = [
        {"Home": "index.md"},
        {"Guides": pages("guides/*.md")},
        {"Manual": [page for page in pages("*.md") if page not in REFERENCE + PROJECT]},
        {"Reference": REFERENCE},
        {"Project": PROJECT},
    ]


def on_files(files: Any, config: Any) -> None:
    """Add the pages that lie outside docs/, and the source files that any page links to."""
    added = dict(OUTSIDE)
    for page in (*OUTSIDE.values(), *DOCS.rglob("*.md")):
        for link in LINK.findall(CODE.sub("", page.read_text(encoding="utf-8"))):
            target = (page.parent / link).resolve()
            if target.exists() and not target.is_relative_to(DOCS):
                added[_address(target)] = target
    for address, path in added.items():
        names = (each.name for each in sorted(path.glob("[!_.]*")))
        content = "\n".join(names) if path.is_dir() else path.read_bytes()
        files.append(File.generated(config, address, content=content))


def on_page_markdown(markdown: str, page: Any, **rest: Any) -> str:
    address = page.file.src_uri
    folder = OUTSIDE.get(address, DOCS / address).parent

    def moved(link: re.Match[str]) -> str:
        target = _address((folder / link[0]).resolve())
        return posixpath.relpath(target, posixpath.dirname(address) or ".")

    parts = CODE.split(markdown)
    parts[::2] = [LINK.sub(moved, prose) for prose in parts[::2]]
    return "".join(parts).replace("<!-- docstrings -->", _directives() * (address == "api.md"))


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    pages = {source: address for address, source in OUTSIDE.items()}
    return pages.get(path) or f"source/{path.relative_to(ROOT).as_posix()}.txt"


def _directives() -> str:
    """Exports load lazily, so mkdocstrings is told where each one lives."""
    homes = [home.replace(":", ".") for home in trainmem._EXPORTS.values() if ":" in home]
    lines = ["## trainmem", *(f"::: trainmem.{home}" for home in homes)]
    lines += [
        "## Every result",
        *(f"::: trainmem.report.base.BaseResult.{name}" for name in ("plot", "report", "to_dict")),
    ]
    options = "    options: {heading_level: 2, show_root_full_path: true, show_submodules: false}"
    lines += [f"::: trainmem.{module}\n{options}" for module in MODULES]
    return "\n\n".join(lines)
