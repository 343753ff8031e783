"""Compare two checkpoints, or two records."""

from pathlib import Path

from trainmem.errors import InputError
from trainmem.records.compare_records import compare_records
from trainmem.records.log import folder_of
from trainmem.records.result import Diff


def diff(a: str | Path, b: str | Path, *, allow_pickle: bool = False) -> Diff:
    """Where two checkpoints differ, by carrier; or at which step two records part.

    A checkpoint is a torch, safetensors or Lightning file, or a Hugging Face folder. No code in
    it runs unless `allow_pickle` is set.
    """
    for path in (a, b):
        if not Path(path).exists():
            raise InputError(f"There is nothing at {path}; name a checkpoint or a record.")
    first, second = folder_of(Path(a)), folder_of(Path(b))
    if first and second:
        return compare_records(first, second)
    if first or second:
        raise InputError(
            f"Only {first or second} is a record; give two records or two checkpoints."
        )
    from trainmem.records.compare_checkpoints import compare_checkpoints  # records need no torch

    return compare_checkpoints(Path(a), Path(b), allow_pickle)
