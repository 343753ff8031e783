"""Which column of a log plays which part, and the table of those columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import pyarrow as pa

from trainmem.errors import InputError, check_choice
from trainmem.report.text import first_few

MAX_ROWS = 50_000_000
STEP_NAMES = ("step", "global_step", "_step", "steps", "update", "iteration", "iter")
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
    unnamed_time: str | None = None  # a column of steps that the log has, and that is not read

    def others(self) -> dict[str, str]:
        named = {role: getattr(self, role) for role in ("group", "time", "action", "done", "value")}
        return {role: name for role, name in named.items() if name}

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.state, *self.others().values()]))


@dataclass
class LogTable:
    columns: dict[str, pd.Series]
    roles: Roles
    cautions: list[str] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)  # rows of the log not here, by reason
    gaps: Sequence[int] = ()  # the rows after which a line was lost
    missing: tuple[str, ...] = ()  # labels of the state that the reader put for "no value"

    @classmethod
    def from_arrow(cls, table: pa.Table, roles: Roles, cautions: list[str]) -> "LogTable":
        check_rows(len(table))
        columns = {n: pd.Series(pd.arrays.ArrowExtensionArray(table[n])) for n in roles.names()}
        return cls(columns, roles, cautions)

    def release(self) -> None:
        """Drop the columns, and make Arrow hand their memory back."""
        self.columns.clear()
        pa.default_memory_pool().release_unused()


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"The log has {rows:,} rows and the limit is {MAX_ROWS:,}; pass a part.")


def resolve(roles: Roles, header: Sequence[str]) -> tuple[Roles, list[str]]:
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
            raise InputError(f"Name the column to analyse with --column: {first_few(header, 30)}.")
    cautions = [
        f"The column {name!r} was not used. If it tells runs apart, pass it as --group; "
        "otherwise the runs are read as one."
        for name in free
        if name.casefold().removesuffix("_id") in _RUN_NAMES
        and name not in state
        and not (roles.group or roles.done)
    ]
    steps = (name for name in free if name.strip().casefold() in STEP_NAMES and name not in state)
    unnamed_time = None if roles.time else next(steps, None)
    return replace(roles, state=state, unnamed_time=unnamed_time, **others), cautions


def _match(name: str, header: Sequence[str]) -> str:
    matches = [column for column in header if column == name] or [
        column for column in header if column.strip().casefold() == name.strip().casefold()
    ]
    if len(matches) > 1:
        raise InputError(f"There are {len(matches)} columns named {name!r}; rename all but one.")
    if not matches:
        check_choice("column", name, header)
    return matches[0]
