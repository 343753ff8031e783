"""Have Linux refuse writes outside some folders, whatever code makes them. This imports no torch.

Landlock needs no privileges. It holds for the calling thread and for all that this starts, and from
its version 8 on for the other threads too. It cannot be lifted.
"""

import ctypes
import errno
import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1
_ALL_THREADS = 1 << 3
_NO_NEW_PRIVILEGES = 38  # an option of prctl

_WRITE_FILE = 1 << 1
_MAKE_FILE = 1 << 8
_MAKE_LINK = 1 << 12
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14

# The first version would refuse every move between two folders, also where writing is allowed.
_LEAST_VERSION = 2
_VERSION_WITH_TRUNCATE = 3
_VERSION_WITH_ALL_THREADS = 8


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(word) if isinstance(word, int) else word for word in arguments]
    result = int(ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _version() -> int:
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel lacks it, or a container forbids it
            return _call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    return 0


def is_available() -> bool:
    return _version() >= _LEAST_VERSION


def write_only_in(places: Iterable[Path]) -> None:
    """They are folders or files. Elsewhere, no file can be made or opened for writing any more."""
    version = _version()
    rights = _WRITE_FILE | _MAKE_FILE | _MAKE_LINK | _MOVE_BETWEEN_FOLDERS
    if version >= _VERSION_WITH_TRUNCATE:
        rights |= _TRUNCATE
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        for place in places:
            _allow(ruleset, place, rights)
        ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, _ALL_THREADS if version >= _VERSION_WITH_ALL_THREADS else 0)
    except OSError as error:
        if error.errno != errno.E2BIG:  # the thread has inherited as many rulesets as it can hold
            raise
    finally:
        os.close(ruleset)


def _allow(ruleset: int, place: Path, rights: int) -> None:
    try:
        descriptor = os.open(place, os.O_PATH)
    except OSError:  # what cannot be reached cannot be written to
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _WRITE_FILE | _TRUNCATE
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
