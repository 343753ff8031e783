"""How many steps back the next state depends: Pearson's test, calibrated by Monte Carlo.

The calibration by sequences is exact for one run. With several, their lengths are not held fixed.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from trainmem.streams.resampling import monte_carlo_p, shuffle_walks
from trainmem.streams.sequences import DENSE_CELLS, Sequences

MAX_ORDER = 8
DRAWS = 1999
WALK_ROWS = 20_000  # longer logs are calibrated by drawing tables, which costs nothing per row
TABLE_DRAWS, TABLE_CELLS, TABLE_SIDE, TABLES = 999, 20_000, 50, 400
SPARSE_ROWS = 50_000
LEAST_STEPS = 50


@dataclass(frozen=True)
class OrderTest:
    """Order `order` against `order + 1`: given that many states, does one more help?"""

    order: int
    statistic: float
    df: int
    p: float
    p_calibrated: float
    steps: int
    steps_calibrated: int  # fewer than `steps` where a long log has too many tables to draw
    enough_data: bool

    @property
    def raises_order(self) -> bool:
        # Stricter than 5%, since the estimate takes the highest of several tests.
        return self.p_calibrated <= (0.01 if self.order < 2 else 0.0025)


@dataclass(frozen=True)
class _Tables:
    """For each sequence between them, the counts of the oldest state against the next state."""

    table: np.ndarray
    row: np.ndarray  # rows and columns are numbered across all tables, table by table
    column: np.ndarray
    count: np.ndarray

    @classmethod
    def of(
        cls, context: np.ndarray, past: np.ndarray, future: np.ndarray, count: np.ndarray
    ) -> "_Tables":
        table = _numbered(context)
        row, column = (_numbered(table * (side.max() + 1) + side) for side in (past, future))
        return cls(table, row, column, count)

    def totals(self, index: np.ndarray) -> np.ndarray:
        return np.bincount(index, self.count)

    def owners(self, index: np.ndarray) -> np.ndarray:
        """The table of each row, or of each column."""
        owners = np.empty(index.max() + 1, dtype=np.int64)
        owners[index] = self.table
        return owners

    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        return np.bincount(self.owners(self.row)), np.bincount(self.owners(self.column))

    def inverse_expected(self) -> np.ndarray:
        margins = self.totals(self.row)[self.row] * self.totals(self.column)[self.column]
        return self.totals(self.table)[self.table] / margins


def _numbered(keys: np.ndarray) -> np.ndarray:
    if keys.max() < DENSE_CELLS and len(keys) > WALK_ROWS:
        return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
    return np.unique(keys, return_inverse=True)[1]


def order_tests(log: Sequences, max_order: int, rng: np.random.Generator) -> list[OrderTest]:
    """Tests of orders 0 and 1, and of those up to `max_order - 1` whose tables are within reach."""
    room = DENSE_CELLS if len(log.states) > WALK_ROWS else 2**60
    return [
        order_test(log, order, rng)
        for order in range(max_order)
        if order < 2 or log.unit_count ** (order + 1) * len(log.labels) <= room
    ]


def estimate_order(tests: list[OrderTest]) -> int | None:
    """One more than the highest order rejected. None if the data cannot rule out order 2."""
    order = max((test.order + 1 for test in tests if test.raises_order), default=0)
    return order if order > 1 or tests[1].enough_data else None


def order_test(log: Sequences, order: int, rng: np.random.Generator) -> OrderTest:
    words, counts = log.word_counts(order + 1)
    steps = int(counts.sum())
    if not steps:
        return OrderTest(order, 0.0, 0, 1.0, 1.0, 0, 0, False)
    history, future = np.divmod(words, len(log.labels))
    past, context = np.divmod(history, log.unit_count**order if order else log.action_count)
    tables = _Tables.of(context, past, future, counts)
    heights, widths = tables.shapes()
    df = int((heights - 1) @ (widths - 1))
    statistic = max(0.0, float(counts**2 @ tables.inverse_expected() - steps)) if df else 0.0
    p = float(special.chdtrc(df, statistic)) if df else 1.0
    calibrated, used = 1.0, steps
    if df and len(log.states) <= WALK_ROWS:
        calibrated = _p_by_walks(log, order, rng, within_runs=False)
    elif df:
        chosen, used = _affordable(tables)
        part = log.at_most(SPARSE_ROWS) if used < min(steps, SPARSE_ROWS) / 2 else None
        if part is None:
            calibrated = _p_by_tables(tables, chosen, rng)
        else:  # the tables are so many and so empty that walks see more of the log
            calibrated = _p_by_walks(part, order, rng, within_runs=False)
            used = int((part.depth > order).sum())
    # A pass means little unless most steps follow a history that was seen several times.
    rows = tables.totals(tables.row)
    enough = steps >= LEAST_STEPS and rows[rows >= 5].sum() >= steps / 2
    return OrderTest(order, statistic, df, p, calibrated, steps, used, bool(enough))


def order_within_runs(log: Sequences, max_order: int, rng: np.random.Generator) -> int:
    """The order with a transition matrix for each run, so that unlike runs do not inflate it."""
    part = log.at_most(WALK_ROWS)
    for order in reversed(range(max_order)):
        if _p_by_walks(part, order, rng, within_runs=True) <= 0.01:
            return order + 1
    return 0


def _p_by_walks(log: Sequences, order: int, rng: np.random.Generator, within_runs: bool) -> float:
    """Compare with random sequences that have the same counts of words of length `order + 1`."""
    rows = np.flatnonzero(log.depth > order)
    if not len(rows):
        return 1.0
    context = log.contexts(order)[rows - 1].astype(np.int64)
    if within_runs:
        context = context * len(log.run_names) + log.run_of_rows()[rows]
    past = log.units[rows - 1 - order] if order else log.states[rows - 1]
    tables = _Tables.of(context, past, log.states[rows], np.ones(len(rows)))
    heights, widths = tables.shapes()
    table, root = tables.table, len(heights)

    # Lay the tables end to end, so that a cell is a row's offset plus a column's place.
    row_widths = widths[tables.owners(tables.row)]
    row_offsets = np.cumsum(row_widths) - row_widths
    first_columns = np.cumsum(widths) - widths
    offset, place = row_offsets[tables.row], tables.column - first_columns[table]
    row_of_cell = np.repeat(np.arange(len(row_widths)), row_widths)
    table_of_cell = tables.owners(tables.row)[row_of_cell]
    column_of_cell = np.arange(len(row_of_cell)) - row_offsets[row_of_cell]
    column_of_cell += first_columns[table_of_cell]
    weight = tables.totals(table)[table_of_cell] / tables.totals(tables.row)[row_of_cell]
    weight /= tables.totals(tables.column)[column_of_cell]
    observed = weight @ np.bincount(offset + place, minlength=len(weight)) ** 2

    opens = log.depth[rows] == order + 1
    source = np.concatenate([table, np.full(opens.sum(), root)])
    target = np.concatenate([np.where(np.roll(opens, -1), root, np.roll(table, -1)), table[opens]])
    column = np.concatenate([place, place[opens]])
    row_reached = np.concatenate([np.roll(offset, -1), offset[opens]])
    edges = np.argsort(source, kind="stable")
    first_edge = np.searchsorted(source[edges], np.arange(root + 2))
    threshold = observed * (1 - 1e-10)  # ties count as extreme, whatever the rounding
    draws = (
        399 if within_runs or len(rows) > WALK_ROWS else DRAWS if len(rows) <= 5000 else TABLE_DRAWS
    )
    edge_data = target[edges], column[edges], row_reached[edges]
    return monte_carlo_p(*shuffle_walks(first_edge, *edge_data, weight, threshold, draws, rng))


def _affordable(tables: _Tables) -> tuple[np.ndarray, int]:
    """The fullest tables that fit the budget, and how many steps are not left out.

    The choice uses only row and column totals, so the p-value stays valid.
    """
    heights, widths = (np.minimum(side, TABLE_SIDE) for side in tables.shapes())
    sizes = tables.totals(tables.table)
    ranked = np.argsort(-sizes, kind="stable")
    ranked = ranked[(heights[ranked] > 1) & (widths[ranked] > 1)]
    chosen = ranked[np.cumsum((heights * widths)[ranked]) <= TABLE_CELLS][:TABLES]
    return chosen, int(sizes.sum() - sizes[ranked[len(chosen) :]].sum())


def _p_by_tables(tables: _Tables, chosen: np.ndarray, rng: np.random.Generator) -> float:
    """Compare with random tables of the same totals. On long logs that is like shuffling."""
    from scipy.stats import random_table  # slow to import, and short logs never need it

    heights, widths = (np.minimum(side, TABLE_SIDE) for side in tables.shapes())
    entries = np.flatnonzero(np.isin(tables.table, chosen))
    excess = np.zeros(TABLE_DRAWS)
    for index in chosen:
        of_table = entries[tables.table[entries] == index]
        observed = np.zeros((heights[index], widths[index]), dtype=np.int64)
        cells = tuple(
            _lumped(side[of_table], tables.count[of_table]) for side in (tables.row, tables.column)
        )
        np.add.at(observed, cells, tables.count[of_table])
        rows, columns = observed.sum(axis=1), observed.sum(axis=0)
        drawn = random_table.rvs(rows, columns, size=TABLE_DRAWS, random_state=rng)
        excess += (drawn**2 - observed**2).reshape(TABLE_DRAWS, -1) @ (
            rows.sum() / np.outer(rows, columns).ravel()
        )
    return (int((excess >= -1e-6).sum()) + 1) / (TABLE_DRAWS + 1)


def _lumped(index: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Rank the categories by frequency, and merge the rarest."""
    index = index - index.min()
    rank = np.argsort(np.argsort(-np.bincount(index, count), kind="stable"))
    return np.minimum(rank, TABLE_SIDE - 1)[index]
