"""How many resumes may run at the same time."""

import math
import mmap
import os
from pathlib import Path

import psutil

from trainmem.launch.events import Usage
from trainmem.launch.runs import Run

MOST_AT_ONCE = 4  # the search seldom has more sets to try at one time
_SPARE_CORES = 0.2  # what helper threads add to a run that keeps one core busy


def width(resumed: Run, checkpoint: Path, folder: Path) -> int:
    """More than 1 only if they share no GPU and no port, and the checkpoint names no {dir}."""
    usage = resumed.first(Usage)
    if not usage or usage.accelerated or usage.networked or resumed.world_size > 1:
        return 1
    cores = len(psutil.Process().cpu_affinity()) if psutil.LINUX else os.cpu_count() or 1
    by_cores = cores // max(1, math.ceil(usage.cores - _SPARE_CORES))
    by_memory = psutil.virtual_memory().available // (2 * usage.memory)
    count = min(MOST_AT_ONCE, by_cores, by_memory)
    return count if count > 1 and not _mentions(checkpoint, folder) else 1


def _mentions(folder: Path, path: Path) -> bool:
    for file in folder.rglob("*"):
        if file.is_symlink():
            if file.readlink().is_absolute():
                return True
        elif file.is_file() and file.stat().st_size:
            with (
                file.open("rb") as opened,
                mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                if data.find(os.fsencode(path)) >= 0:
                    return True
    return False
