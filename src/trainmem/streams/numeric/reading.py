"""A numeric column as one array for each run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainmem.errors import InputError
from trainmem.streams import columns
from trainmem.streams.roles import Table
from trainmem.streams.sequences import row_order, run_codes
from trainmem.streams.tables import merge_steps

NO_VALUE = "without a finite value"


@dataclass(frozen=True)
class Series:
    name: str
    runs: list[np.ndarray]
    left_out: dict[str, int]  # rows of the log that are not here, by reason
    cautions: list[str]

    @property
    def rows(self) -> int:
        return sum(map(len, self.runs))

    @property
    def rows_read(self) -> int:
        return self.rows + sum(self.left_out.values())


def series_from(table: Table, missing: Sequence[str] = ()) -> Series:
    """Rows without a value are skipped, since a metric is often logged only now and then."""
    table = merge_steps(table)
    (name,), time, cautions = table.roles.state, table.roles.time, list(table.cautions)
    values = columns.numbers_in(table.columns[name], name, missing, finite=False)
    known = np.isfinite(values)  # a gradient norm is infinite where fp16 overflows
    if not known.any():
        raise InputError(f"The column {name!r} has no values; give it one for each step.")
    runs = run_codes(table).codes[known]
    times = columns.times_in(table.columns[time], time)[known] if time else None
    order = row_order(runs, times, cautions)
    pieces = np.split(values[known][order], np.flatnonzero(np.diff(runs[order])) + 1)
    left_out = table.left_out | {NO_VALUE: int((~known).sum())}
    return Series(name, pieces, {why: count for why, count in left_out.items() if count}, cautions)
