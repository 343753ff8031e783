"""Let ranks that write nothing learn of a save in time for their snapshot, through scratch.

Before the first pass of each update they wait until rank 0 has got there, which never waits for
them. Where that does not work, the run only locates the save, and another is told where it is.
"""

import os
import time

from trainmem.launch.plans import Launch

_PATIENCE = 20.0  # seconds; rank 0 may itself be waiting for this rank's pass
_PROGRESS = "progress"  # the last update after which rank 0 has begun a pass without a save
_SAVED = "saved-after"
_GAVE_UP = "gave-up"


def tell_no_save(launch: Launch, update: int) -> None:
    _write(launch, _PROGRESS, update)


def tell_save(launch: Launch, update: int) -> bool:
    """False if some rank has gone on without waiting."""
    _write(launch, _SAVED, update)
    return not launch.file(_GAVE_UP).exists()


def has_saved(launch: Launch, update: int) -> bool:
    """Has rank 0 saved after this update?"""
    deadline = time.monotonic() + _PATIENCE
    while _read(launch, _PROGRESS) < update and not launch.file(_GAVE_UP).exists():
        if _read(launch, _SAVED) == update:
            return True
        if time.monotonic() > deadline:
            launch.file(_GAVE_UP).touch()
        time.sleep(0.001)
    return _read(launch, _SAVED) == update


def _write(launch: Launch, name: str, update: int) -> None:
    descriptor = os.open(launch.file(name), os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, update.to_bytes(8, "little"))
    os.close(descriptor)


def _read(launch: Launch, name: str) -> int:
    try:
        return int.from_bytes(launch.file(name).read_bytes(), "little")
    except FileNotFoundError:
        return 0
