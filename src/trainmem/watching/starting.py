"""Turn watching on in this process. This imports no torch: it waits until the job does."""

import atexit
import os
import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmem.errors import InputError
from trainmem.files import check_writable
from trainmem.keeping.choice import parse_kept
from trainmem.observe.patches import Patches
from trainmem.records import log
from trainmem.state.allowing import parse_allowed
from trainmem.watching import (
    ALLOW_VARIABLE,
    EVENTS_VARIABLE,
    KEEP_VARIABLE,
    RECORD_VARIABLE,
    ROOT_VARIABLE,
    STRICT_VARIABLE,
)

_records: list[Path] = []  # of each call; only the first is written to
_watches: list[Any] = []  # at most one
_waiting = Patches()  # one for all calls, so that they act in their order


def _check_record(record: Path) -> None:
    check_writable(record, "--record")
    if any(not start.get("watched") for start in log.read_starts(record).values()):
        raise InputError(f"{record} is a Recorder's; give the watched job a folder of its own.")


def watch(
    record: str | Path,
    *,
    strict: bool = False,
    allow: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
) -> None:
    """Keep a record of this job, and check each of its resumes, as `trainmem watch` does.

    Call it on every rank, before the checkpoint is loaded. Without `keep` it never changes the run.
    An error in it costs one warning.

    It is off in data workers, and in the processes that a training process starts. A rank that
    takes no part in a save is judged by what it shares with the first rank, and by its own repeated
    updates. Under accumulation, the last batch of each update stands for it.

    A resume that repeats no updates is unknown if its save fell inside a shuffled epoch, if a
    variable that training reads has moved since the load, or if it skips what the job does after a
    save, such as a scheduler's step. So is one that passes over a newer save because it sorts them
    as text.

    Args:
        record: The folder, which all ranks and all restarts of the job share.
        strict: End the job, with exit status 4, if a resume has lost state, or if the record
            has no fingerprint of the save that it loaded.
        allow: Known losses that end no strict job: carriers and paths, as the watch prints them,
            such as "rng,ema.updates". A path also accepts an unknown about it.
        keep: What to store beside each save, and to put back in a resume: carriers and paths, as
            the audit prints them, such as "rng,data,ema.updates".

    Example:
        >>> import trainmem as tm
        >>> tm.watch("runs/job/record")  # doctest: +SKIP
    """
    allowed = parse_allowed(allow)
    kept = parse_kept(keep)
    _records.append(Path(record).absolute())
    is_first = len(_records) == 1

    def attach(_: object) -> None:
        drawn = random.getstate()  # some libraries draw as they are imported
        try:
            from trainmem.watching.job import Watch

            if is_first:
                _check_record(_records[0])
                _watches.append(Watch(_records[0], strict=strict, allowed=allowed))
                _watches[0].attach()
            for running in _watches:
                running.keep(kept)
        except Exception as error:
            print(f"trainmem: The job goes on unwatched: {error}", file=sys.stderr)
        random.setstate(drawn)

    _waiting.after_import("torch", attach)


def watch_as_told() -> None:
    """Start the watch that `trainmem watch` has described in the environment."""
    from trainmem.watching.children import is_a_helper

    if is_a_helper():
        return
    record = Path(os.environ[RECORD_VARIABLE])
    if os.environ.get(ROOT_VARIABLE) == str(os.getpid()):
        atexit.register(_say_if_nothing_trained, record, _size_of_starts(record))
    allow, keep, events = (
        os.fsdecode(bytes.fromhex(os.environ.get(name, "")))
        for name in (ALLOW_VARIABLE, KEEP_VARIABLE, EVENTS_VARIABLE)
    )
    watch(record, strict=STRICT_VARIABLE in os.environ, allow=allow, keep=keep)
    if events:
        _waiting.after_import("torch", lambda _: _write_events(events, record))


def _write_events(destination: str, record: Path) -> None:
    drawn = random.getstate()
    try:
        from trainmem.watching.events import Events  # which needs SciPy, as nothing else here does

        for running in _watches:
            running.events = Events(destination, record)
    except Exception as error:
        print(f"trainmem: The job goes on without --events: {error}", file=sys.stderr)
    random.setstate(drawn)


def _size_of_starts(record: Path) -> int:
    with suppress(OSError):
        return (record / log.STARTS).stat().st_size
    return 0


def _say_if_nothing_trained(record: Path, size_before: int) -> None:
    """This may be a launcher, whose ranks did not get its environment."""
    is_root = os.environ.get(ROOT_VARIABLE) == str(os.getpid())
    if is_root and _size_of_starts(record) == size_before:
        print(f"trainmem: No training of this command was recorded in {record}.", file=sys.stderr)
