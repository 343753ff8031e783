"""Which column of a log plays which part, and the table of those columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import pyarrow as pa

from trainmem.errors import InputError, check_choice
from trainmem.report.text import first_few

MAX_ROWS = 50_000_000
STEP_NAMES = ("step", "global_step", "_step", "steps", "update", "iteration", "iter")
LOSS_NAMES = ("loss", "train loss", "train_loss", "train/loss", "training loss", "lm loss")
_OF_RUN = " - "  # an export names its columns "run - metric"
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
    epoch: str | None = None  # likewise, of epochs
    metric: str | None = None  # of which `state` has a column for each run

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
    free = [name for name in header if name and name not in others.values()]
    wanted = roles.state or (_default_column(free),)
    per_run = _columns_of_runs(wanted[0], free) if len(wanted) == 1 and not roles.group else ()
    state = per_run or tuple(_match(name, header) for name in wanted)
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
    epoch = next((name for name in free if _plain(name) == "epoch" and name not in state), None)
    roles = replace(roles, state=state, unnamed_time=unnamed_time, **others)
    return replace(
        roles, epoch=epoch, metric=run_and_metric(per_run[0])[1] if per_run else None
    ), cautions


def run_and_metric(column: str) -> tuple[str, str]:
    run, _, metric = column.rpartition(_OF_RUN)
    return run, metric


def _plain(name: str) -> str:
    return name.strip().casefold()


def _default_column(free: Sequence[str]) -> str:
    """`state`, the only column, the training loss, or the only metric of an export."""
    names = [_plain(name) for name in free]
    if "state" in names:
        return "state"
    if len(free) == 1:
        return free[0]
    metrics = {run_and_metric(name)[1] for name in names if _OF_RUN in name}
    for loss in LOSS_NAMES:
        if loss in names or loss in metrics:
            return loss
    metrics = {metric.removesuffix("__min").removesuffix("__max") for metric in metrics}
    if len(metrics) == 1:
        return metrics.pop()
    raise InputError(f"Name the column to analyse with --column: {first_few(free, 30)}.")


def _columns_of_runs(metric: str, header: Sequence[str]) -> tuple[str, ...]:
    if any(_plain(name) == _plain(metric) for name in header):
        return ()
    names = [name for name in header if _plain(run_and_metric(name)[1]) == _plain(metric)]
    return tuple(_match(name, header) for name in names)


def _match(name: str, header: Sequence[str]) -> str:
    matches = [column for column in header if column == name] or [
        column for column in header if column.strip().casefold() == name.strip().casefold()
    ]
    if len(matches) > 1:
        raise InputError(f"There are {len(matches)} columns named {name!r}; rename all but one.")
    if not matches:
        check_choice("column", name, header)
    return matches[0]
