"""Tables as text: for the terminal, the page and CSV files."""

import math
from numbers import Integral, Real
from typing import Any

import pandas as pd


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "–"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return f"{float(value) + 0.0:.4g}"  # adding zero drops the sign of -0.0
    return str(value)


def table_text(table: pd.DataFrame) -> str:
    return table.map(cell_text).to_string(index=False) if len(table) else "(no rows)"


def csv_text(table: pd.DataFrame) -> str:
    """CSV in which a spreadsheet reads every label as text, never as a formula."""
    return table.map(_defused).rename(columns=_defused).to_csv(index=False)


def _defused(value: Any) -> Any:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
