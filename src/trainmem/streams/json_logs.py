"""Logs in JSON. Python's own parser reads them, since they hold NaN and keys that change type."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainmem.errors import InputError
from trainmem.records import log
from trainmem.records.rows import BATCH_CHECKSUMS
from trainmem.report.text import first_few
from trainmem.streams.columns import label_text
from trainmem.streams.resumes import REPLACED
from trainmem.streams.roles import LogTable, Roles, resolve
from trainmem.streams.text_files import TextFile

Objects = Callable[[], Iterator[dict[str, Any]]]
_NAN = "NaN"  # a loss that is NaN is not one that was left out of a row


def parse_json(file: TextFile) -> Any:
    """The list or the columns that a .json file holds, or None if it holds JSON Lines."""
    file.survey()
    try:
        with file.text() as text:
            content = json.load(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise InputError(f"{file.path} is not valid JSON ({error}); mend it.") from None
    if isinstance(content, list):
        return content
    fields = content if isinstance(content, dict) else {}
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
    logs = [key for key, value in lists.items() if isinstance(value[0], dict)]
    if len(logs) > 1 or not lists:
        what = f"several lists of objects ({', '.join(logs)})" if logs else "no list"
        raise InputError(f"{file.path} holds {what}; it needs one, with an item for each step.")
    return lists[logs[0]] if logs else lists


def read_json_lines(file: TextFile, asked: Roles) -> LogTable:
    """A line that a full disk or a kill cut short is left out, and breaks the sequence."""
    lines, _ = file.survey()
    torn: dict[int, int] = {}  # each such line, with the number of rows before it

    def objects() -> Iterator[dict[str, Any]]:
        rows = 0
        with file.text() as text:
            for number, line in enumerate(text, start=1):
                try:
                    row = json.loads(line) if line.strip() else {}
                except json.JSONDecodeError as error:
                    row = None
                    if _is_cut_short(line, error) and len(torn) <= 3 + lines // 10:
                        torn[number], row = rows, {}
                if not isinstance(row, dict):
                    raise InputError(
                        f"Line {number:,} of {file.path} is not a JSON object; write one on each "
                        "line."
                    )
                if row:
                    rows += 1
                    yield row

    table = read_objects(file.path, objects, asked)
    if not torn:
        return table
    caution = (
        f"Lines that were cut short were left out: {first_few(torn, 10)}. "
        "No transition leaves the row before each."
    )
    return replace(
        table,
        cautions=[*table.cautions, caution],
        left_out={"cut short": len(torn)},
        gaps=[rows - 1 for rows in torn.values() if rows],
    )


def read_record_folder(folder: Path, asked: Roles) -> LogTable:
    """What `trainmem.Recorder` logged, without the steps that a resume went on to replace."""
    if not (folder / log.STARTS).is_file():
        raise InputError(f"{folder} is a folder, and not a Recorder's; name a file in it.")
    record = log.read_record(folder)
    checksums = ("state", BATCH_CHECKSUMS)
    rows = [{k: v for k, v in row.items() if k not in checksums} for row in record.steps.values()]
    table = read_objects(folder / log.STEPS, lambda: iter(rows), asked)
    jumps = np.diff(list(record.steps))
    cautions = list(table.cautions)
    if len(log.rank_folders(folder)) > 1:
        cautions.append("Only rank 0 was read. For another rank, pass its folder, such as rank-1.")
    return replace(
        table,
        cautions=cautions,
        left_out={"cut short": record.torn, REPLACED: len(record.rows) - len(rows)},
        gaps=np.flatnonzero(jumps > np.median(jumps)).tolist() if record.torn and rows[1:] else (),
    )


def _is_cut_short(line: str, error: json.JSONDecodeError) -> bool:
    opening = line.strip("\0 \n")[:2]  # a power cut can leave zeros in place of the last writes
    return '{"'.startswith(opening) and error.msg != "Extra data"


def read_objects(path: Path, objects: Objects, asked: Roles) -> LogTable:
    header = list({key: None for row in islice(objects(), 10_000) for key in row})
    if not header:
        raise InputError(f"{path} is empty; it needs one JSON object for each step.")
    roles, cautions = resolve(asked, header)
    schema = pa.schema([(name, pa.string()) for name in roles.names()])
    rows, parts = objects(), []
    previous: list[dict[str, Any]] = []
    watch_steps = "step" in header and not (roles.group or roles.time or roles.done)
    while batch := list(islice(rows, 20_000)):
        cells = {
            name: [_cell(row.get(name), name in roles.state) for row in batch]
            for name in schema.names
        }
        parts.append(pa.table(cells, schema))
        if watch_steps and (caution := _step_back([*previous, *batch])):
            cautions, watch_steps = [*cautions, caution], False
        previous = batch[-1:]
    return replace(LogTable.from_arrow(pa.concat_tables(parts), roles, cautions), missing=(_NAN,))


def _step_back(rows: list[dict[str, Any]]) -> str | None:
    steps = [step for row in rows if isinstance(step := row.get("step"), int)]
    for before, after in pairwise(steps):
        if after < before:
            return (
                f"The step falls from {before:,} to {after:,}, as after a resume or in a new run. "
                "All rows were read as one run; pass --group to keep the parts apart."
            )
    return None


def _cell(value: Any, keeps_nan: bool) -> str | None:
    if keeps_nan and isinstance(value, float) and math.isnan(value):
        return _NAN
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return label_text(tuple(value) if isinstance(value, list) else value) or None
