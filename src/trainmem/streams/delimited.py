"""CSV and TSV files as people save them. Every cell stays text: `NA` and `01` are labels."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from trainmem.errors import InputError

SEPARATORS = (",", ";", "\t", "|")
LINES_EXAMINED = 200


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    lines_before_data: int


def find_layout(path: Path, expected: Sequence[str]) -> Layout:
    """Find the separator and the header row, below any title. `expected` names help."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, LINES_EXAMINED))
    if any("\0" in line for line in lines):
        raise UnicodeError
    wanted = {name.strip().casefold() for name in expected}
    candidates = [found for mark in SEPARATORS if (found := _candidate(lines, mark, wanted))]
    if not candidates:
        raise InputError(f"{path} is empty; it needs a header row and one row for each step.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _candidate(
    lines: list[str], separator: str, wanted: set[str]
) -> tuple[tuple[int, ...], Layout] | None:
    """The most likely header if this is the separator, and how well it fits."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [([cell.strip() for cell in row], reader.line_num) for row in reader]
    rows = [(cells, line) for cells, line in rows if any(cells) and cells[0][:4] != "sep="]
    if not rows:
        return None
    width = Counter(len(cells) for cells, _ in reversed(rows)).most_common(1)[0][0]

    def fit(cells: list[str]) -> tuple[int, ...]:
        named = len(wanted & {cell.casefold() for cell in cells})
        # A title fills one cell. A header may leave blank an index column or trailing ones.
        filled = sum(map(bool, cells)) > 1 or bool(cells[-1])
        return named, len(cells) == width, filled

    names, line = max(rows, key=lambda row: fit(row[0]))
    return (*fit(names), len(names)), Layout(separator, names, line)


def read_columns(path: Path, layout: Layout, names: Sequence[str]) -> pa.Table:
    """The named columns as trimmed text, with null for an empty cell and no blank rows."""
    positions = [str(index) for index in range(len(layout.names))]
    misfits: list[str] = []

    def on_misfit(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(layout.separator + " \t"):
            misfits.append(f"{row.text[:60]!r} has {row.actual_columns}")
            return "error"
        return "skip"

    try:
        batches = arrow_csv.open_csv(
            path,
            arrow_csv.ReadOptions(
                skip_rows=layout.lines_before_data, column_names=positions, use_threads=False
            ),
            arrow_csv.ParseOptions(
                delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=on_misfit
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
        kept = [_tidy(batch, layout.names, names) for batch in batches]
    except pa.ArrowInvalid as error:
        if misfits:
            raise InputError(
                f"The header of {path} has {len(positions)} cells but the row {misfits[0]}; "
                "mend or remove that row, and quote labels that hold the separator."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        if "Empty CSV" not in str(error):
            raise
        kept = []
    if not kept:
        raise InputError(f"{path} has no rows below its header; it needs one for each step.")
    return pa.concat_tables(kept)


def _tidy(batch: pa.RecordBatch, header: list[str], names: Sequence[str]) -> pa.Table:
    cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
    filled = [pc.not_equal(column, "") for column in cells]
    columns = {}
    for name in names:
        index = header.index(name)
        # A quote that follows padding is not seen as a quote by the parser.
        text = pc.utf8_trim(cells[index], '"') if _quoted(cells[index]) else cells[index]
        columns[name] = pc.if_else(pc.not_equal(text, ""), text, None)
    if len(cells) == 1:  # here an empty cell is written "", and a blank row is only spaces
        return pa.table(columns).filter(pc.or_(filled[0], pc.equal(batch.column(0), "")))
    used = filled[0]
    for more in filled[1:]:
        used = pc.or_(used, more)
    return pa.table(columns).filter(used)


def _quoted(column: pa.Array) -> bool:
    return bool(pc.all(pc.and_(pc.starts_with(column, '"'), pc.ends_with(column, '"'))).as_py())
