"""The scratch disk: copies of checkpoints, and how much room an audit will take."""

import shutil
from pathlib import Path

from trainmem.errors import InputError
from trainmem.launch.plans import Options

# In checkpoints, beside the script's own {dir}: its copy, and weights to measure distances by.
_TO_COMPARE = 2
_TO_PROVE = 4  # with the lost values, and the gradients to replay


def modification_times(folder: Path | None) -> dict[Path, int]:
    files = folder.rglob("*") if folder else ()
    return {file: file.lstat().st_mtime_ns for file in files if not file.is_dir()}


def forecast(folder: Path, files: list[str], options: Options) -> str:
    """Once the first training run has written these files in `folder`."""
    size = sum((folder / name).stat().st_size for name in files if (folder / name).exists())
    needed = size * (_TO_PROVE if options.repair else _TO_COMPARE)
    if needed > (free := shutil.disk_usage(folder).free):
        cheaper = ", or pass --no-repair" if size * _TO_COMPARE <= free else ""
        raise InputError(
            f"The checkpoint has {_bytes(size)}, so the audit may need {_bytes(needed)} more of "
            f"scratch, and {_bytes(free)} are free; name a larger disk with --scratch{cheaper}."
        )
    return f"the checkpoint has {_bytes(size)}: expect up to {_bytes(needed + size)} of scratch"


def _bytes(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.3g} {unit}"
    return f"{count / 1e3:.3g} kB"
