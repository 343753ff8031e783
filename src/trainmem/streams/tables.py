"""Any input (a file, lists, an array, a data frame) as a table of the columns that matter."""

import csv
import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from trainmem.errors import InputError, check_choice, require
from trainmem.records import log
from trainmem.streams.delimited import read_delimited
from trainmem.streams.json_logs import parse_json, read_json_lines, read_objects, read_record_folder
from trainmem.streams.roles import LogTable, Roles, check_rows, resolve, run_and_metric
from trainmem.streams.text_files import TextFile
from trainmem.streams.text_logs import is_text_log, read_text_log
from trainmem.streams.trainer_logs import is_trainers, read_trainers

DELIMITED, JSON = (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson", ".json")
TEXT = (".txt", ".log", ".out")  # printed lines, or a table
BINARY, COMPRESSED = (".parquet", ".pq", ".npy", ".xlsx"), (".gz", ".bz2", ".zst")


def load_table(data: Any, roles: Roles) -> LogTable:
    table = _load(data, roles)
    return _stacked(table, table.roles.metric) if table.roles.metric else table


def _stacked(table: LogTable, metric: str) -> LogTable:
    """A column for each run, as one column of them all."""
    roles, rows = table.roles, len(table.columns[table.roles.state[0]])
    check_rows(rows * len(roles.state))
    runs = [run_and_metric(name)[0] for name in roles.state]
    parts = {name: [table.columns[name]] * len(runs) for name in roles.others().values()}
    parts[metric] = [table.columns[name] for name in roles.state]
    columns = {name: pd.concat(part, ignore_index=True) for name, part in parts.items()}
    columns["run"] = pd.Series(pd.Categorical(runs).repeat(rows))
    roles = replace(roles, state=(metric,), group="run", metric=None)
    return replace(table, columns=columns, roles=roles)


def _load(data: Any, roles: Roles) -> LogTable:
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
        roles, cautions = resolve(roles, header)
        return LogTable({n: data.iloc[:, header.index(n)] for n in roles.names()}, roles, cautions)
    if roles.names():
        raise InputError(
            f"Lists and arrays have no column {roles.names()[0]!r}; pass a table with named "
            "columns, or leave the column names out."
        )
    return _from_sequences(data)


def _from_sequences(data: Any) -> LogTable:
    """One sequence, or one for each inner list or row. A tuple is a state of several parts."""
    if isinstance(data, pd.Categorical):
        data = pd.Series(data)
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
    return LogTable({"state": pd.Series(data)}, Roles(("state",)))


def _with_runs(labels: pd.Series, runs: np.ndarray) -> LogTable:
    return LogTable({"state": labels, "run": pd.Series(runs)}, Roles(("state",), group="run"))


def _read_file(path: Path, roles: Roles) -> LogTable:
    if not path.exists():
        raise InputError(f"There is no file {str(path)[:200]}; check the path.")
    if is_trainers(path) and not (path / log.STARTS).is_file():
        return read_trainers(path, roles)
    if path.is_dir():
        return read_record_folder(path, roles)
    if path.name == log.STEPS and not roles.group and (path.parent / log.STARTS).is_file():
        return read_record_folder(path.parent, roles)
    return _read_by_suffix(path, roles)


def _read_by_suffix(path: Path, roles: Roles) -> LogTable:
    packed = path.suffix.lower() in COMPRESSED
    suffix = (path.with_suffix("") if packed else path).suffix.lower()
    text = TextFile(path, partial(pa.input_stream, path))
    try:
        if suffix not in (*DELIMITED, *JSON, *BINARY) and is_text_log(text, roles):
            return read_text_log(text, roles)
        check_choice("file type", suffix, (*DELIMITED, *TEXT, *JSON, *(() if packed else BINARY)))
        if suffix in (*DELIMITED, *TEXT):
            return read_delimited(text, roles)
        if suffix in JSON:
            return _read_json(text, roles) if suffix == ".json" else read_json_lines(text, roles)
        if suffix == ".npy":
            return load_table(_read_array(path), roles)
        return _read_workbook(path, roles) if suffix == ".xlsx" else _read_parquet(path, roles)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (pa.ArrowException, csv.Error, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} cannot be read as a {suffix} file ({error}).") from None


def _read_parquet(path: Path, asked: Roles) -> LogTable:
    file = parquet.ParquetFile(path)
    check_rows(file.metadata.num_rows)
    roles, cautions = resolve(asked, file.schema_arrow.names)
    return LogTable.from_arrow(file.read(roles.names()), roles, cautions)


def _read_json(file: TextFile, roles: Roles) -> LogTable:
    content = parse_json(file)
    if content is None:
        return read_json_lines(file, roles)
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        return read_objects(file.path, lambda: iter(content), roles)
    return load_table(content, roles)


def _read_workbook(path: Path, roles: Roles) -> LogTable:
    """The first sheet with content, by way of CSV, so that titles and blanks follow one rule."""
    require("openpyxl", "excel")
    try:
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl"
        )
    except (KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not a valid workbook ({error}); save it as CSV.") from None
    name, *others = [name for name, sheet in sheets.items() if len(sheet)] or list(sheets)
    content = sheets[name].to_csv(header=False, index=False).encode()
    table = read_delimited(TextFile(path, partial(pa.BufferReader, content)), roles)
    note = f"Only the sheet {name!r} was read, and not {', '.join(map(repr, others))}."
    return replace(table, cautions=[*table.cautions, note]) if others else table


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError):
        raise InputError(
            f"{path} is not a plain .npy array of numbers or text (pickled objects are never "
            "loaded); save one, or use a CSV file with a group column for ragged runs."
        ) from None


def merge_steps(table: LogTable) -> LogTable:
    """Make one row of the rows that share a run and a time, and hold one state between them.

    Loggers such as Lightning's write each metric of a step on a row of its own.
    """
    roles, states = table.roles, list(table.roles.state)
    if not roles.time or not any(table.columns[name].hasnans for name in states):
        return table
    keys = list(dict.fromkeys(name for name in (roles.group, roles.time) if name))
    frame = pd.DataFrame({n: column.reset_index(drop=True) for n, column in table.columns.items()})
    if set(keys) & set(states) or frame[keys].isna().any(axis=None):
        return table
    times = frame[roles.time]
    near = frame[times.isin(times[frame[states].isna().any(axis=1)].unique())]
    steps, agree = near.groupby(keys, sort=False, observed=True), np.ones(len(near), dtype=bool)
    for name in frame.columns.difference(keys):
        agree &= (steps[name].transform("count" if name in states else "nunique") <= 1).to_numpy()
    merging = near[agree]
    filled = merging.groupby(keys, sort=False, observed=True).transform("first")
    frame.loc[filled.index, filled.columns] = filled
    frame = frame.drop(merging.index[merging.duplicated(keys)])
    merged = {"merged with another row of the same step": len(times) - len(frame)}
    return replace(
        table,
        columns={name: frame[name] for name in frame},
        left_out=table.left_out | merged,
        gaps=(np.searchsorted(frame.index, table.gaps, side="right") - 1).tolist(),
    )
