"""Tables as text: for the terminal, the page and CSV files."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import pandas as pd

MOST_ROWS = 12


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value) + 0.0:.4g}"  # adding zero drops the sign of -0.0
    return str(value)


def table_text(table: pd.DataFrame) -> str:
    return table.map(cell_text).to_string(index=False) if len(table) else "(no rows)"


def short_table_text(table: pd.DataFrame) -> str:
    """Below a result's findings, where it has to fit the same screen."""
    if len(table) <= MOST_ROWS + 1:
        return table_text(table)
    return f"{table_text(table[:MOST_ROWS])}\nThe page has {len(table) - MOST_ROWS:,} more rows."


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """One below the other, with their names in the column `result`."""
    return pd.concat(tables, names=["result"]).reset_index(0).reset_index(drop=True)


def csv_text(table: pd.DataFrame) -> str:
    """CSV in which a spreadsheet reads every label as text, never as a formula."""
    return table.map(_defused).rename(columns=_defused).to_csv(index=False)


def _defused(value: Any) -> Any:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
