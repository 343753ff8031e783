"""Any input (a file, lists, an array, a data frame) as a table of the columns that matter."""

import csv
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from trainmem.errors import InputError, check_choice
from trainmem.streams.columns import label_text
from trainmem.streams.delimited import find_layout, read_columns

MAX_ROWS = 50_000_000
MAX_TEXT_BYTES = 8 * 2**30
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".pq", ".jsonl", ".ndjson", ".npy")
_RUN_NAMES = {"run", "sequence", "episode", "group", "seed", "trajectory", "session", "user"}


@dataclass(frozen=True)
class Roles:
    """Which column plays which part."""

    state: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    action: str | None = None
    done: str | None = None
    value: str | None = None

    def others(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if role != "state" and name}

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.state, *self.others().values()]))


@dataclass
class Table:
    columns: dict[str, pd.Series]
    roles: Roles
    cautions: list[str] = field(default_factory=list)

    def release(self) -> None:
        """Drop the columns, and make Arrow hand their memory back."""
        self.columns.clear()
        pa.default_memory_pool().release_unused()


def load_table(data: Any, roles: Roles) -> Table:
    if isinstance(data, str | os.PathLike):
        return _read_file(Path(data), roles)
    if isinstance(data, np.ndarray) and not data.dtype.isnative:  # which pandas cannot take
        check_rows(data.size)
        data = data.astype(data.dtype.newbyteorder("="))
    if isinstance(data, Mapping) or getattr(getattr(data, "dtype", None), "names", None):
        try:
            data = pd.DataFrame(data)
        except ValueError as error:
            raise InputError(
                f"The columns do not make a table ({error}); pass ragged runs as a list of lists."
            ) from None
    if hasattr(data, "columns") and hasattr(data, "to_pandas"):  # Arrow and Polars
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        check_rows(len(data))
        header = [str(name) for name in data.columns]
        roles, cautions = _resolve(roles, header)
        return Table({n: data.iloc[:, header.index(n)] for n in roles.names()}, roles, cautions)
    if roles.names():
        raise InputError(
            f"Lists and arrays have no column {roles.names()[0]!r}; pass a table with named "
            "columns, or leave the column names out."
        )
    return _from_sequences(data)


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"The log has {rows:,} rows and the limit is {MAX_ROWS:,}; pass a part.")


def _from_sequences(data: Any) -> Table:
    """One sequence, or one for each inner list or row. A tuple is a state of several parts."""
    if hasattr(data, "__array__") and not isinstance(data, pd.Series):
        data = np.asarray(data)
        check_rows(data.size)
        if data.ndim not in (1, 2):
            raise InputError(f"The array has shape {data.shape}; pass (steps,) or (runs, steps).")
        if data.ndim == 2 and 1 not in data.shape:
            runs = np.repeat(np.arange(len(data), dtype=np.int32), data.shape[1])
            return _with_runs(pd.Series(data.ravel()), runs)
        data = data.ravel()
    elif not isinstance(data, pd.Series):
        if not hasattr(data, "__iter__"):
            raise InputError(f"Pass a file, a list, an array or a data frame, not {data!r}.")
        check_rows(len(data) if hasattr(data, "__len__") else 0)
        data = list(data)
    first = next(iter(data), None)
    if hasattr(first, "__len__") and not isinstance(first, str | bytes | tuple):
        if not all(hasattr(run, "__len__") and not isinstance(run, str) for run in data):
            raise InputError("The list mixes runs and single labels; make every item a run.")
        lengths = [len(run) for run in data]
        check_rows(sum(lengths))
        labels = [x for run in data for x in (run.tolist() if hasattr(run, "tolist") else run)]
        return _with_runs(pd.Series(labels), np.repeat(np.arange(len(lengths)), lengths))
    return Table({"state": pd.Series(data)}, Roles(("state",)))


def _with_runs(labels: pd.Series, runs: np.ndarray) -> Table:
    return Table({"state": labels, "run": pd.Series(runs)}, Roles(("state",), group="run"))


def _read_file(path: Path, roles: Roles) -> Table:
    if not path.is_file():
        raise InputError(f"There is no file {str(path)[:200]}; check the path.")
    suffix = path.suffix.lower()
    check_choice("file type", suffix, SUFFIXES)
    try:
        if suffix == ".npy":
            return load_table(_read_array(path), roles)
        if suffix in (".parquet", ".pq"):
            file = parquet.ParquetFile(path)
            check_rows(file.metadata.num_rows)
            roles, cautions = _resolve(roles, file.schema_arrow.names)
            table = file.read(roles.names())
        elif path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of 8 GiB for text; pass a part of it.")
        elif suffix in TEXT_SUFFIXES:
            table, roles, cautions = _read_delimited(path, roles)
        else:
            table, roles, cautions = _read_json_lines(path, roles)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (pa.ArrowException, csv.Error) as error:
        raise InputError(f"{path} is not a valid {suffix} file ({error}); mend it.") from None
    check_rows(len(table))
    columns = {n: pd.Series(pd.arrays.ArrowExtensionArray(table[n])) for n in roles.names()}
    return Table(columns, roles, cautions)


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError):
        raise InputError(
            f"{path} is not a plain .npy array of numbers or text (pickled objects are never "
            "loaded); save one, or use a CSV file with a group column for ragged runs."
        ) from None


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """Python's own parser, since logs that it wrote hold NaN, and keys that change type."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                record = json.loads(line) if line.strip() else {}
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"Line {number:,} of {path} is not a JSON object; write one on each line."
                )
            if record:
                yield record


def _read_json_lines(path: Path, asked: Roles) -> tuple[pa.Table, Roles, list[str]]:
    header = list({key: None for record in islice(_records(path), 10_000) for key in record})
    if not header:
        raise InputError(f"{path} is empty; it needs one JSON object for each step.")
    roles, cautions = _resolve(asked, header)
    records, parts = _records(path), []
    schema = pa.schema([(name, pa.string()) for name in roles.names()])
    while batch := list(islice(records, 20_000)):
        cells = {name: [_cell(record.get(name)) for record in batch] for name in schema.names}
        parts.append(pa.table(cells, schema))
    return pa.concat_tables(parts), roles, cautions


def _cell(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return label_text(tuple(value) if isinstance(value, list) else value) or None


def _read_delimited(path: Path, asked: Roles) -> tuple[pa.Table, Roles, list[str]]:
    layout = find_layout(path, [*(asked.state or ["state"]), *asked.others().values()])
    roles, cautions = _resolve(asked, layout.names)
    table = read_columns(path, layout, roles.names())
    name = roles.state[0]
    if not asked.state and name.casefold() != "state" and len(table):
        # Nothing vouches for this header: it may be the first label, or a title.
        labels = table[name].slice(0, 100_000).to_pylist()
        if name in labels:
            raise InputError(
                f"The first row of {path} ({name!r}) looks like data; add a header row, or "
                f"confirm that it is one with --column {name!r}."
            )
        if len(layout.names) == 1 and labels.count(labels[0]) == 1 and labels[0].isalpha():
            raise InputError(
                f"Either {name!r} or {labels[0]!r} could be the header of {path}; name the "
                "right one with --column."
            )
    return table, roles, cautions


def _resolve(roles: Roles, header: Sequence[str]) -> tuple[Roles, list[str]]:
    """Spell each name as the header does, and choose the state column if none was named."""
    others = {role: _match(name, header) for role, name in roles.others().items()}
    state = tuple(_match(name, header) for name in roles.state)
    free = [name for name in header if name and name not in others.values()]
    if not state:
        if any(name.strip().casefold() == "state" for name in free):
            state = (_match("state", header),)
        elif len(free) == 1:
            state = (_match(free[0], header),)
        else:
            raise InputError(
                f"Name the column that holds the states with --column: {', '.join(header[:30])}."
            )
    cautions = [
        f"The column {name!r} was not used. If it tells runs apart, pass it as --group; "
        "otherwise transitions cross from one run to the next."
        for name in free
        if name.casefold().removesuffix("_id") in _RUN_NAMES
        and name not in state
        and not (roles.group or roles.done)
    ]
    return replace(roles, state=state, **others), cautions


def _match(name: str, header: Sequence[str]) -> str:
    found = [column for column in header if column == name] or [
        column for column in header if column.strip().casefold() == name.strip().casefold()
    ]
    if len(found) > 1:
        raise InputError(f"There are {len(found)} columns named {name!r}; rename all but one.")
    if not found:
        check_choice("column", name, header)
    return found[0]
