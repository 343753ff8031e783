"""CSV and TSV files as people save them. Every cell stays text: `NA` and `01` are labels."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from trainmem.errors import InputError
from trainmem.report.text import first_few
from trainmem.streams.layout import TextLayout, find_layout, long_cells
from trainmem.streams.roles import LogTable, Roles, resolve
from trainmem.streams.text_files import TextFile

BLANK, HEADER, TITLE = "blank", "repeating the header", "above the header"


def read_delimited(file: TextFile, asked: Roles) -> LogTable:
    lines, quoted = file.survey()
    # An export has no column of the metric's own name, so only its step marks its header.
    expected = [*(asked.state or ["state", "loss"]), *asked.others().values(), "step"]
    layout = find_layout(file, expected)
    _check_not_a_value(layout, asked.names())
    roles, cautions = resolve(asked, layout.names)
    if layout.separator == " ":  # aligned columns have runs of spaces, and Arrow expects one
        with file.open() as stream:
            content = re.sub(rb"(?m)^ +| +(?= |\r?$)", b"", stream.read())
        file = TextFile(file.path, partial(pa.BufferReader, content))
    skipped: Counter[str] = Counter()
    try:
        table = _read_columns(file, layout, roles.names(), skipped)
    except (InputError, pa.ArrowInvalid):
        if quoted:  # a stray quote is then the likelier cause
            _check_quotes(file, layout)
        raise
    if quoted and layout.lines_before_data + len(table) + skipped.total() < lines:
        cautions += _check_quotes(file, layout)
    cautions += _doubts(layout, skipped[HEADER])
    if len(table):
        cautions += _check_header(file, layout, table, roles.state[0], bool(asked.state))
    left_out = {TITLE: len(layout.above), HEADER: skipped[HEADER]}
    return replace(LogTable.from_arrow(table, roles, cautions), left_out=left_out)


def _check_not_a_value(layout: TextLayout, names: Sequence[str]) -> None:
    header = {name.casefold() for name in layout.names}
    for name in (name for name in names if name.strip().casefold() not in header):
        for row in layout.below:
            if name in row[: len(layout.names)]:
                raise InputError(
                    f"{name!r} is a value in the column {layout.names[row.index(name)]!r}, and no "
                    f"column; choose from: {first_few(layout.names, 30)}. If each row holds one "
                    "metric, pivot the log to a column for each."
                )


def _doubts(layout: TextLayout, headers: int) -> list[str]:
    doubts = []
    full = [row for row in layout.above if sum(map(bool, row)) >= len(layout.names) > 1]
    if full:
        doubts.append(
            f"Line {layout.lines_before_data} was taken for the header, and the lines above it "
            f"were left out, such as {layout.separator.join(full[-1])[:60]!r}."
        )
    if headers:
        doubts.append(
            "The header comes again further down, as where logs were joined or a run was resumed. "
            "It was skipped; if a new run starts there, pass --group."
        )
    return doubts


def _check_header(
    file: TextFile, layout: TextLayout, table: pa.Table, name: str, asked: bool
) -> list[str]:
    """A header that nothing vouches for may be the first label, or a title."""
    vouched = asked or name.casefold() == "state"
    if vouched and len(layout.names) > 1:
        return []
    again = pc.any(pc.equal(table[name], name)).as_py()
    if vouched:
        caution = f"{name!r} was read as a label below the header. Remove any repeated header."
        return [caution] if again else []
    if again:
        raise InputError(
            f"The first row of {file.path} ({name!r}) looks like data; add a header row, or "
            f"confirm that it is one with --column {name!r}."
        )
    labels = table[name].slice(0, 100_000).to_pylist()
    if len(layout.names) == 1 and labels.count(labels[0]) == 1 and (labels[0] or "").isalpha():
        raise InputError(
            f"Either {name!r} or {labels[0]!r} could be the header of {file.path}; name the "
            "right one with --column."
        )
    return []


def _check_quotes(file: TextFile, layout: TextLayout) -> list[str]:
    """Arrow lets a stray quote swallow the rows after it. Python's strict reader does not."""
    start, marks = 1, len(layout.names) - 1
    cautions: list[str] = []
    with file.text() as text, long_cells():
        rows = csv.reader(text, delimiter=layout.separator, skipinitialspace=True, strict=True)
        while True:
            try:
                row = next(rows, None)
            except csv.Error:
                if rows.line_num > start:
                    raise InputError(
                        f"A quote opens on line {start:,} of {file.path} and is not closed "
                        'properly, so it would swallow the rows after it; remove it, or write "" '
                        "for it inside a quoted cell."
                    ) from None
                row = []  # an odd quote within one line loses no row
            if row is None:
                return cautions
            inside = [line for cell in row for line in cell.split("\n")[1:-1]]
            if inside and not cautions and all(x.count(layout.separator) == marks for x in inside):
                cautions.append(
                    f"Lines {start:,} to {rows.line_num:,} lie within one pair of quotes and were "
                    "read as one row, though they look like several. Check those quotes."
                )
            start = rows.line_num + 1


def _read_columns(
    file: TextFile, layout: TextLayout, names: Sequence[str], skipped: Counter[str]
) -> pa.Table:
    """The named columns as trimmed text, with null for an empty cell."""
    positions = [str(index) for index in range(len(layout.names))]
    misfits: list[str] = []

    def on_misfit(row: arrow_csv.InvalidRow) -> str:
        if row.text.strip(layout.separator + " \t"):
            misfits.append(f"{row.text[:60]!r} has {row.actual_columns}")
            return "error"
        skipped[BLANK] += 1
        return "skip"

    try:
        batches = arrow_csv.open_csv(
            file.open(),
            arrow_csv.ReadOptions(
                skip_rows=layout.lines_before_data, column_names=positions, use_threads=False
            ),
            arrow_csv.ParseOptions(
                delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=on_misfit
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
        kept = [_tidy(batch, layout.names, names, skipped) for batch in batches]
    except pa.ArrowInvalid as error:
        if misfits:
            raise InputError(
                f"The header of {file.path} has {len(positions)} cells but the row {misfits[0]}; "
                "mend or remove that row, and quote labels that hold the separator."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        if "straddl" in str(error):
            raise InputError(
                f"A row of {file.path} is longer than the limit of 1 MiB; drop its long column, "
                "or save the log as Parquet."
            ) from None
        if "Empty CSV" not in str(error):
            raise
        kept = []
    if not kept:
        raise InputError(f"{file.path} has no rows below its header; it needs one for each step.")
    return pa.concat_tables(kept)


def _tidy(
    batch: pa.RecordBatch, header: list[str], names: Sequence[str], skipped: Counter[str]
) -> pa.Table:
    """The named columns, without blank rows and repeated headers."""
    cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
    used = reduce(pc.or_, [pc.not_equal(column, "") for column in cells])
    if len(cells) == 1:  # here an empty cell is written "", and a blank row is only spaces
        used = pc.or_(used, pc.equal(batch.column(0), ""))
    skipped[BLANK] += used.false_count
    if len(cells) > 1 and (headers := _repeated_headers(cells, header, used)) is not None:
        skipped[HEADER] += headers.true_count
        used = pc.and_not(used, headers)
    columns = {}
    for name in names:
        index = header.index(name)
        # A quote that follows padding is not seen as a quote by the parser.
        text = pc.utf8_trim(cells[index], '"') if _quoted(cells[index]) else cells[index]
        columns[name] = pc.if_else(pc.not_equal(text, ""), text, None)
    return pa.table(columns).filter(used)


def _repeated_headers(cells: list[pa.Array], header: list[str], used: pa.Array) -> pa.Array | None:
    """Which rows hold the names of the columns, or None if no row does."""
    spellings = pa.array([form for name in header for form in (name, f'"{name}"')])
    is_header = used
    for column in reversed(cells):  # the first cell of a joined file may carry a byte order mark
        column = pc.utf8_ltrim(column, "\ufeff") if column is cells[0] else column
        if not (is_header := pc.and_(is_header, pc.is_in(column, spellings))).true_count:
            return None
    rows = zip(*(column.filter(is_header).to_pylist() for column in cells), strict=True)
    plain = [[cell.strip('"\ufeff') for cell in row] for row in rows]
    if moved := next((r for r in plain if r != header and sorted(r) == sorted(header)), None):
        raise InputError(
            f"The header comes again with its columns in another order ({first_few(moved, 30)}); "
            "give all parts of the log one order."
        )
    return pc.replace_with_mask(is_header, is_header, pa.array([row == header for row in plain]))


def _quoted(column: pa.Array) -> bool:
    return bool(pc.all(pc.and_(pc.starts_with(column, '"'), pc.ends_with(column, '"'))).as_py())
