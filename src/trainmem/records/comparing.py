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

    A file's format is told by its first bytes. Large tensors are memory-mapped or read one at a
    time. Shards read as one model, and names that differ only by a wrapper (`module.`,
    `_orig_mod.`, FSDP's, PEFT's) or an outer key are matched. In a folder, a file that needs pickle
    or has another format is compared byte for byte, so two `Trainer` runs differ in
    `training_args.bin`, which holds the output path. A checkpoint file that is empty or all zeros
    is `unread`. With `allow_pickle`, OmegaConf values are compared unresolved.

    Records are compared at the steps at which both have checksums; a watched job and a `Recorder`
    by a sample of the weights. One carrier is named as first if a resume did not restore it, if it
    is an input to the update, or if it differs alone. A generator that neither run draws from does
    not count, unless a module owns it. Nor does a float, flag or text among a module's attributes,
    where frameworks keep timers and paths. Records of format 1 lack the keys of dicts, the content
    of objects, modules' attributes and generators, and parameters outside the model.

    Args:
        a: A checkpoint file or folder, or a record.
        b: Another of the same kind.
        allow_pickle: Unpickle what needs it, which can run any code in the files.
        tolerance: Floating-point tensors and numbers of two checkpoints count as equal if their
            L2 distance is at most this fraction of the larger norm.

    Returns:
        A result with `equal` and the `differences`; for records also `first_step`, `carrier` and
        `ranks`.

    Example:
        >>> import tempfile, torch, trainmem as tm
        >>> folder = tempfile.TemporaryDirectory()
        >>> for name in "ab":
        ...     torch.save(torch.nn.Linear(4, 3).state_dict(), f"{folder.name}/{name}.pt")
        >>> tm.diff(f"{folder.name}/a.pt", f"{folder.name}/b.pt").equal
        False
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
