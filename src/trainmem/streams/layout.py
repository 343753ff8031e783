"""Find the separator of a CSV or TSV file and its header row, below any title."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from trainmem.errors import InputError
from trainmem.streams.columns import label_numbers
from trainmem.streams.text_files import TextFile

SEPARATORS = (",", ";", "\t", "|")
LINES_EXAMINED = 200


@dataclass(frozen=True)
class TextLayout:
    separator: str
    names: list[str]
    lines_before_data: int
    above: list[list[str]]  # the rows above the header
    below: list[list[str]]  # the first rows below it


@contextmanager
def long_cells() -> Iterator[None]:
    """Lift the csv module's limit on a cell, which is global, for the time of a block."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def find_layout(file: TextFile, expected: Sequence[str]) -> TextLayout:
    """The `expected` column names help to find the header."""
    with file.text() as text:
        lines = list(islice(text, LINES_EXAMINED))
    if any("\0" in line for line in lines):
        raise UnicodeError
    wanted = {name.strip().casefold() for name in expected}
    with long_cells():
        candidates = [
            fitting for mark in SEPARATORS if (fitting := _candidate(lines, mark, wanted))
        ]
        spaced = _candidate([line.strip() for line in lines], " ", wanted)
    if not candidates:
        raise InputError(f"{file.path} is empty; it needs a header row and a row for each step.")
    (named, *_), layout = max(candidates, key=lambda candidate: candidate[0])
    if spaced and not named and len(layout.names) == 1:
        # Labels hold spaces too, so they separate only if the rows split evenly and the header
        # then names a column, or the whole lines are of no use as labels.
        (named, *_), split = spaced
        even = sum(len(row) == len(split.names) for row in split.below) > 0.9 * len(split.below)
        if even and len(split.names) > 1 and (named or len(set(lines)) == len(lines) > 20):
            return split
    return layout


def _candidate(
    lines: list[str], separator: str, wanted: set[str]
) -> tuple[tuple[int, ...], TextLayout] | None:
    """The most likely header if this is the separator, and how well it fits."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    numbered = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    numbered = [(row, line) for row, line in numbered if any(row) and row[0][:4] != "sep="]
    if not numbered:
        return None
    # numpy.savetxt writes its header as a comment.
    rows = [row[1:] if separator == " " and row[0] == "#" else row for row, _ in numbered]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]

    def shape(row: list[str]) -> tuple[bool, bool]:
        # A title fills one cell. A header may leave blank an index column or trailing ones.
        return len(row) == width, sum(map(bool, row)) > 1 or any(row[-1:])

    first = max(range(len(rows)), key=lambda index: shape(rows[index]))

    def fit(index: int) -> tuple[int, ...]:
        named = len(wanted & {cell.casefold() for cell in rows[index]})
        if named and index > first and _looks_like_data(rows, index):
            named = 0
        return named, *shape(rows[index])

    best = max(range(len(rows)), key=fit)
    layout = TextLayout(separator, rows[best], numbered[best][1], rows[:best], rows[best + 1 :])
    return (*fit(best), len(layout.names)), layout


def _looks_like_data(rows: list[list[str]], index: int) -> bool:
    """Whether a row holds a number, or a cell that comes again in its column."""
    cells = rows[index]
    others = [row for row in rows[:index] + rows[index + 1 :] if row != cells or len(cells) == 1]
    again = any(a == b != "" for row in others for a, b in zip(cells, row, strict=False))
    return again or any(label_numbers([cell]) is not None for cell in cells)
