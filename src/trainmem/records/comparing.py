"""Compare two checkpoints, or two records."""

import math
from numbers import Real
from pathlib import Path

from trainmem.errors import InputError
from trainmem.records.compare_records import compare_records
from trainmem.records.log import folder_of
from trainmem.records.result import Diff


def diff(
    a: str | Path, b: str | Path, *, allow_pickle: bool = False, tolerance: float = 0.0
) -> Diff:
    """Where two checkpoints differ, by carrier; or at which step and rank two records diverge.

    Args:
        a, b: Two checkpoint files or folders, or two records.
        allow_pickle: Unpickle what needs it, which can run any code in the files.
        tolerance: Floating-point tensors and numbers of two checkpoints count as equal if their
            L2 distance is at most this fraction of the larger norm.
    """
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf):
        raise InputError(f"tolerance must be a number from 0 up, such as 1e-6, not {tolerance!r}.")
    for path in (a, b):
        if not Path(path).exists():
            raise InputError(f"There is nothing at {path}; name a checkpoint or a record.")
    first, second = folder_of(Path(a)), folder_of(Path(b))
    if first and second:
        if tolerance:
            raise InputError("Records hold checksums, so no tolerance applies; leave it out.")
        return compare_records(first, second)
    if first or second:
        raise InputError(
            f"Only {first or second} is a record; give two records or two checkpoints."
        )
    from trainmem.records.compare_checkpoints import compare_checkpoints  # records need no torch

    return compare_checkpoints(Path(a), Path(b), allow_pickle, float(tolerance))
