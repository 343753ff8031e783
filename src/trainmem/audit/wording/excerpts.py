"""The script's lines around a save or a load, for the page."""

import ast
import functools
import textwrap
import tokenize

from trainmem import privacy
from trainmem.observe.places import Location
from trainmem.report.page import Excerpt

_BEFORE, _AFTER = 4, 3  # lines around the statement
_LONGEST_STATEMENT = 14


def excerpts(saved_at: Location | None, loaded_at: Location | None) -> tuple[Excerpt, ...]:
    places = (("The save", saved_at), ("The load", loaded_at))
    return tuple(filter(None, (_excerpt(label, place) for label, place in places if place)))


def _excerpt(label: str, location: Location) -> Excerpt | None:
    """None if the file cannot be read as Python, as after an edit or on another machine."""
    try:
        with tokenize.open(location.file) as file:
            source = file.read()
        return _cut(source, f"{label}, at {location.line}", int(location.line.rpartition(":")[2]))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


@functools.lru_cache(maxsize=16)  # many suspects share one save and one load
def _cut(source: str, title: str, number: int) -> Excerpt | None:
    tree, lines = privacy.parsed(source), privacy.masked_source(source)
    around = [
        node
        for node in ast.walk(tree)  # which gives the outer ones first
        if isinstance(node, ast.stmt) and node.lineno <= number <= (node.end_lineno or 0)
    ]
    if not around:
        return None
    first = max(1, number - _BEFORE)
    last = min((around[-1].end_lineno or number) + _AFTER, number + _LONGEST_STATEMENT)
    for function in (node for node in around if isinstance(node, ast.FunctionDef)):
        first, last = max(first, function.lineno), min(last, function.end_lineno or last)
    while first < number and not lines[first - 1]:
        first += 1
    shown = textwrap.dedent("\n".join(lines[first - 1 : last])).rstrip()
    if privacy.MASK in shown:
        title += ", with strings masked"
    return Excerpt(title, tuple(shown.split("\n")), first, number)
