"""One column as what its role needs: labels, bins, numbers, times or flags."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainmem.errors import InputError, check_count

MAX_STATES = 1000
MAX_FRACTIONAL_LABELS = 50
NOT_A_NUMBER = ("na", "nan", "n/a", "#n/a", "null", "none")
_FLAGS = {
    **dict.fromkeys(["1", "1.0", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "0.0", "false", "f", "no", "n"], False),
}


class ContinuousColumn(InputError):
    """The column holds measurements, and not labels."""


@dataclass(frozen=True)
class Coded:
    """Each row's place among the sorted labels, and -1 where the value is missing."""

    codes: np.ndarray
    labels: list[str]


def coded(column: pd.Series, name: str, missing: Sequence[str] = (), states: bool = True) -> Coded:
    """`states` says that the labels will index a matrix, so that there must be few."""
    try:
        if states:  # refuse a column of ids before hashing all of it
            _check_few(column.iloc[:200_000].dropna().unique(), name, len(column))
        codes, distinct = pd.factorize(column)
    except (TypeError, pa.ArrowNotImplementedError):
        raise InputError(
            f"The column {name!r} holds lists or objects; give it one label or number a row."
        ) from None
    if states:
        _check_few(distinct, name, len(column))
    texts = [label_text(value) for value in distinct]
    labels = _sorted(set(texts) - {"", *missing})
    place = {label: index for index, label in enumerate(labels)}
    lookup = np.array([*(place.get(text, -1) for text in texts), -1], dtype=np.int32)
    return Coded(lookup[codes], labels)


def categories(column: pd.Series, missing: Sequence[str] = ()) -> list[str]:
    """The labels that a categorical column declares, whether or not they occur."""
    declared = []
    if isinstance(column.dtype, pd.CategoricalDtype):
        declared = list(column.cat.categories)
    elif isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_dictionary(
        column.dtype.pyarrow_dtype
    ):
        chunks = pa.chunked_array(pa.array(column)).chunks
        declared = [value for chunk in chunks for value in chunk.dictionary.to_pylist()]
    return _sorted(set(map(label_text, declared)) - {"", *missing})


def label_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if float(value).is_integer() else str(value)
    if isinstance(value, tuple):
        return " | ".join(map(label_text, value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def label_numbers(labels: Sequence[str]) -> np.ndarray | None:
    """The labels as numbers, if all of them are."""
    try:
        numbers = np.array(labels, dtype=float)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def _sorted(labels: set[str]) -> list[str]:
    ordered = sorted(labels)
    return ordered if label_numbers(ordered) is None else sorted(ordered, key=float)


def has_fractions(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype) or categories(column):
        return False
    try:
        return _are_fractional(column.iloc[:200_000].dropna().unique())
    except (TypeError, pa.ArrowNotImplementedError):  # lists, which `coded` refuses
        return False


def _are_fractional(distinct: Any) -> bool:
    sample = [label_text(value).replace(",", ".") for value in distinct[:200]]
    filled = [text for text in sample if text.lower() not in ("", *NOT_A_NUMBER)]
    numbers = pd.to_numeric(pd.Series(filled, dtype=object), errors="coerce").dropna()
    # A few cells that are no numbers do not make it a column of labels; they are named later.
    return len(numbers) > 0.9 * len(filled) and bool((numbers % 1 > 0).any())


def _check_few(distinct: Any, name: str, rows: int) -> None:
    count = len(distinct)
    crowded = count > MAX_STATES or (count > 20 and count > 0.8 * rows)
    if _are_fractional(distinct) and (crowded or count > MAX_FRACTIONAL_LABELS):
        raise ContinuousColumn(
            f"The column {name!r} holds continuous numbers ({count:,} or more distinct values); "
            "cut them into states with --bins, such as --bins 4."
        )
    if crowded:
        raise InputError(
            f"The column {name!r} has {count:,} or more distinct values in {rows:,} rows, like a "
            f"column of ids; choose one whose values repeat (the limit is {MAX_STATES:,} states), "
            "or merge rare labels. For counts or scores, pass --numeric or --bins."
        )


def combined(parts: Sequence[Coded], names: Sequence[str]) -> Coded:
    """Several columns as one state. It is missing where any part is."""
    whole = parts[0]
    for part in parts[1:]:
        width = len(part.labels)
        pairs = np.where((whole.codes < 0) | (part.codes < 0), -1, whole.codes * width + part.codes)
        seen = np.flatnonzero(np.bincount(pairs[pairs >= 0]))
        if len(seen) > MAX_STATES:
            raise InputError(
                f"The columns {', '.join(names)} make {len(seen):,} or more states and the limit "
                f"is {MAX_STATES:,}; use fewer columns or fewer bins."
            )
        codes = np.where(pairs < 0, -1, np.searchsorted(seen, pairs)).astype(np.int32)
        whole = Coded(
            codes, [f"{whole.labels[i // width]} | {part.labels[i % width]}" for i in seen]
        )
    return whole


def numbers_in(
    column: pd.Series, name: str, missing: Sequence[str] = (), finite: bool = True
) -> np.ndarray:
    """Floats, with NaN where the value is missing."""
    if pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        numbers = _parse_numbers(_as_text(column), name, missing)
    marks = [float(mark) for mark in missing if label_numbers([mark]) is not None]
    if marks:
        numbers = np.where(np.isin(numbers, marks), np.nan, numbers)
    if finite and np.isinf(numbers).any():
        raise InputError(f"The column {name!r} holds an infinite number; blank or replace it.")
    return numbers


def is_empty_nan(column: pd.Series) -> bool:
    """NumPy's floats have no other way to say that a cell is empty."""
    return isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"


def not_finite_in(column: pd.Series, numbers: np.ndarray) -> np.ndarray:
    """Which cells hold a NaN or an infinity, unlike those that are empty or marked as missing."""
    is_not_finite, blank = np.isinf(numbers), np.flatnonzero(np.isnan(numbers))
    cells = column.iloc[blank]
    if is_empty_nan(column):
        is_not_finite[blank] = cells.isna()
    elif len(blank):
        is_not_finite[blank] = cells.astype("string").str.lower().isin(["nan", "-nan"])
    return is_not_finite


def _as_text(column: pd.Series) -> pa.ChunkedArray:
    is_text = column.dtype == pd.ArrowDtype(pa.string())
    return pa.chunked_array(pa.array(column if is_text else column.astype("string[pyarrow]")))


def _parse_numbers(text: pa.ChunkedArray, name: str, missing: Sequence[str]) -> np.ndarray:
    blanks = pa.array(["", *NOT_A_NUMBER, *(mark.lower() for mark in missing)])
    numbers, filled = np.empty(len(text)), 0
    commas = pc.any(pc.match_substring(text, ",")).as_py()
    if commas:
        _check_decimal_commas(text, name)
    for chunk in text.chunks:
        cells = pc.if_else(pc.is_in(pc.ascii_lower(chunk), blanks), None, chunk)
        cells = pc.replace_substring(cells, ",", ".") if commas else cells
        try:
            part = pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            odd = next((c for c in cells.to_pylist() if c and label_numbers([c]) is None), "text")
            raise InputError(
                f"The column {name!r} must hold plain numbers, but holds {odd!r}; mend that cell."
            ) from None
        numbers[filled : filled + len(part)] = part
        filled += len(part)
    return numbers


def _check_decimal_commas(text: pa.ChunkedArray, name: str) -> None:
    """A comma is a decimal mark only if it cannot be separating thousands."""
    with_comma = text.filter(pc.match_substring(text, ","))
    grouped = pc.all(pc.match_substring_regex(with_comma, r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"))
    if grouped.as_py() or pc.any(pc.match_substring(text, ".")).as_py():
        raise InputError(
            f"In the column {name!r}, the comma in {with_comma[0].as_py()!r} could mark decimals "
            "or thousands; write numbers with a decimal point and no grouping."
        )


def binned(numbers: np.ndarray, bins: int | Sequence[float]) -> Coded:
    """Cut at the given edges, or into bins of equal counts. A bin includes its upper edge."""
    known = numbers[~np.isnan(numbers)]
    if not len(known):
        return Coded(np.full(len(numbers), -1, dtype=np.int32), [])
    edges = _edges(known, bins)
    digits = next(d for d in range(4, 18) if len({f"{e:.{d}g}" for e in edges}) == len(edges))
    marks = [f"{edge:.{digits}g}" for edge in edges]
    labels = [f"≤ {marks[0]}", *(f"({a}, {b}]" for a, b in pairwise(marks)), f"> {marks[-1]}"]
    codes = np.searchsorted(edges, numbers).astype(np.int32)
    codes[np.isnan(numbers)] = -1
    return Coded(codes, labels)


def _edges(known: np.ndarray, bins: int | Sequence[float]) -> np.ndarray:
    count = len(bins) + 1 if isinstance(bins, Sequence | np.ndarray) else bins
    check_count("The number of bins", count, 2)
    if count > MAX_STATES:
        raise InputError(f"{count:,} bins are over the limit of {MAX_STATES:,}; ask for fewer.")
    if isinstance(bins, Integral):
        edges = np.quantile(known, np.arange(1, count) / count, method="lower")
        below_top = known.max(where=known < known.max(), initial=known.min())
        return np.unique(np.minimum(edges, below_top))  # ties must not leave the top bin empty
    edges = np.asarray(bins, dtype=float)
    if not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise InputError(f"Bin edges must be finite and rise, unlike {edges.tolist()}.")
    return edges


def times_in(column: pd.Series, name: str) -> np.ndarray:
    """Values that sort in time order: numbers, or ISO dates."""
    if column.isna().any():
        row = int(np.argmax(column.isna().to_numpy())) + 1
        raise InputError(f"Data row {row:,} has no {name!r}, so no place in time; fill it in.")
    if column.dtype.kind in "iuf":
        return column.to_numpy()
    if column.dtype.kind in "mM":
        return pd.factorize(column, sort=True)[0]
    text = _as_text(column)
    try:
        return pc.cast(text, pa.int64()).to_numpy()  # nanoseconds do not fit a float
    except pa.ArrowInvalid:
        if label_numbers([text[0].as_py().replace(",", ".")]) is not None:
            return times_in(pd.Series(numbers_in(column, name)), name)
    dates = pd.to_datetime(text.to_pandas(), format="ISO8601", utc=True, errors="coerce")
    if dates.isna().any():
        odd = text[int(np.argmax(dates.isna()))].as_py()
        raise InputError(
            f"The time {odd!r} in the column {name!r} is neither a number nor an ISO date; "
            "write dates as 2024-01-31, or leave --time out to keep the order of the rows."
        )
    return dates.astype("int64").to_numpy()


def flags_in(column: pd.Series, name: str) -> np.ndarray:
    """True or false for each row. An empty cell is false."""
    flags = coded(column, name)
    for label in flags.labels:
        if label.lower() not in _FLAGS:
            raise InputError(
                f"The column {name!r} holds {label!r}; use 1 and 0, or true and false."
            )
    return np.array([*(_FLAGS[label.lower()] for label in flags.labels), False])[flags.codes]
