"""The logs that trainers leave in a folder: `trainer_state.json`, and TensorBoard's event files."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd

from trainmem.errors import InputError, check_choice, require
from trainmem.observe.frameworks import TRAINER_STATE
from trainmem.report.text import first_few
from trainmem.streams.json_logs import read_objects
from trainmem.streams.roles import LogTable, Roles

_EVENTS = "*tfevents*"


def is_trainers(path: Path) -> bool:
    if path.is_dir():
        return (path / TRAINER_STATE).is_file() or bool(_runs_in(path))
    return path.name == TRAINER_STATE or path.match(_EVENTS)


def _runs_in(folder: Path) -> list[Path]:
    return sorted({file.parent for depth in ("", "*/") for file in folder.glob(depth + _EVENTS)})


def read_trainers(path: Path, asked: Roles) -> LogTable:
    roles = replace(asked, time=asked.time or "step")
    state = path / TRAINER_STATE if path.is_dir() else path
    if state.name != TRAINER_STATE or not state.is_file():
        return _read_events(path, roles)
    try:
        rows = json.loads(state.read_bytes())["log_history"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{state} is cut short, or has no log_history; name another.") from None
    return read_objects(state, lambda: iter(rows), replace(roles, state=roles.state or ("loss",)))


def _read_events(path: Path, roles: Roles) -> LogTable:
    folders = _runs_in(path) if path.is_dir() else [path]
    if len(folders) > 1:
        raise InputError(f"{path} holds several runs; name one of {first_few(folders, 4)}.")
    reader = require("tensorboard.backend.event_processing.event_accumulator", "tensorboard")
    events = reader.EventAccumulator(str(folders[0]), {reader.SCALARS: 0})
    tags = events.Reload().Tags()[reader.SCALARS]
    if len(roles.state) != 1 and len(tags) != 1:
        raise InputError(f"Name one scalar with --column: {first_few(tags, 30) or 'it has none'}.")
    wanted = (roles.state or tags)[0]
    tag = wanted if wanted in tags else {tag.casefold(): tag for tag in tags}.get(wanted.casefold())
    check_choice("column", tag or wanted, tags)
    # A resume logs some steps again, and the later value stands.
    values = {event.step: event.value for event in events.Scalars(tag)}
    columns = {wanted: pd.Series(list(values.values())), "step": pd.Series(list(values))}
    return LogTable(columns, Roles((wanted,), time="step"))
