"""Tell subscribers what the process is about to do to a file. This imports no torch.

Python raises an audit event before each such call. Libraries that open files natively are hooked.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from trainmem.observe.patches import Patches

# "write" comes for every path that gets content, after whatever that does to an old file.
Operation = Literal[
    "read",
    "write",
    "append to",
    "overwrite",
    "truncate",
    "rename",
    "delete",
    "change the mode of",
    "change the owner of",
    "make a hard link to",
]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_subscribers: list[Callable[[Operation, Path], None]] = []
_untold: set[int] = set()  # threads
_native = threading.local()


@contextmanager
def untold() -> Iterator[None]:
    """For a subscriber's own work on files."""
    if threading.get_ident() in _untold:
        yield
        return
    _untold.add(threading.get_ident())
    try:
        yield
    finally:
        _untold.discard(threading.get_ident())


def subscribe(patches: Patches, subscriber: Callable[[Operation, Path], None]) -> None:
    """Those who subscribe first are told first."""
    _add_audit_hook()
    _subscribers.append(subscriber)
    patches.add("file operations", lambda: _subscribers.remove(subscriber))


@functools.cache  # an audit hook cannot be removed, so there is one for the life of the process
def _add_audit_hook() -> None:
    handlers = _HANDLERS  # Python clears a module's globals at its exit, and still calls the hook

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and _subscribers and threading.get_ident() not in _untold:
            handlers[event](*arguments)

    sys.addaudithook(hook)


def hook_safetensors(patches: Patches) -> None:
    def hook(library: Any) -> None:
        patches.around(library, "serialize_file", _serialize)
        patches.before(library, "safe_open", lambda filename, *_, **__: _read(filename))

    patches.after_import("safetensors", hook)


def _serialize(original: Any, tensors: Any, filename: Any, *rest: Any, **named: Any) -> Any:
    _native.serializer = original
    try:
        write(filename)
    finally:
        _native.serializer = None
    return original(tensors, filename, *rest, **named)


def writes_whole() -> bool:
    """For a subscriber: will this file appear all at once?

    A link does. And newer versions of safetensors rename a draft, out of Python's sight.
    """
    if getattr(_native, "is_linking", False):
        return True
    serializer = getattr(_native, "serializer", None)
    return serializer is not None and _renames(serializer)


@functools.cache
def _renames(serializer: Any) -> bool:
    import tempfile

    with untold(), tempfile.NamedTemporaryFile() as file:
        before = Path(file.name).stat().st_ino
        serializer({}, file.name)
        return Path(file.name).stat().st_ino != before


def target_of(name: Any) -> Path | None:
    """The file that opening `name` reaches. A descriptor was seen when it was opened."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    return Path(os.path.realpath(os.fsdecode(name)))


def is_lock(path: Path) -> bool:
    """An empty lock file holds nothing to lose."""
    return path.suffix == ".lock" and path.is_file() and not path.stat().st_size


def write(name: Any) -> None:
    if path := target_of(name):
        if os.path.isfile(path):  # noqa: PTH113
            _tell("overwrite", path)
        _tell("write", path)


def _tell(operation: Operation, path: Path | None) -> None:
    if path is not None and threading.get_ident() not in _untold:
        for subscriber in list(_subscribers):
            subscriber(operation, path)


def _read(name: Any) -> None:
    _tell("read", target_of(name))


def _open(name: Any, mode: Any, flags: int) -> None:
    if not flags & _WRITING:
        if not str(name).endswith((".py", ".pyc")):
            _read(name)
    elif flags & os.O_APPEND and not flags & os.O_TRUNC:
        _tell("append to", target_of(name))
        _tell("write", target_of(name))
    elif flags & os.O_EXCL:  # fails by itself if the file exists
        _tell("write", target_of(name))
    else:
        write(name)
        if not flags & os.O_TRUNC:
            _read(name)


def _change(operation: Operation, name: Any, folder: int | None = None) -> None:
    entry = open_file(name) if isinstance(name, int) else _entry(name, folder)
    if (path := Path(os.path.realpath(entry))).is_file() or path.is_dir():
        _tell(operation, path)


def _rename(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _tell("rename", _entry(source, source_folder))
    _tell("overwrite", _entry(target, target_folder))
    _tell("write", _entry(target, target_folder))


def _mkdir(name: Any, mode: int, folder: int) -> None:
    if not (path := _entry(name, folder)).exists():
        _tell("write", path)


def _remove(name: Any, folder: int | None = None) -> None:
    _tell("delete", _entry(name, folder))


def _link(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _tell("make a hard link to", _entry(source, source_folder))
    _tell("write", _entry(target, target_folder))


def _symlink(source: Any, path: Any, folder: int) -> None:
    _native.is_linking = True
    try:
        _tell("write", _entry(path, folder))
    finally:
        _native.is_linking = False


def _entry(name: Any, folder: int | None) -> Path:
    """The directory entry itself, which may be a link, relative to an open folder if given."""
    path = Path(os.fsdecode(name))
    if folder is not None and folder >= 0:
        path = open_file(folder) / path
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def open_file(descriptor: int) -> Path:
    """The path of the file that is open there, or a link to it."""
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))).strip("\0"))
    return Path(f"/proc/self/fd/{descriptor}")


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.rename": _rename,
    "os.remove": _remove,
    "shutil.rmtree": _remove,
    "os.rmdir": _remove,
    "os.truncate": lambda name, length: _change("truncate", name),
    "os.chmod": lambda name, mode, folder: _change("change the mode of", name, folder),
    "os.chown": lambda name, *ids: _change("change the owner of", name, ids[-1]),
    "os.mkdir": _mkdir,
    "os.symlink": _symlink,
    "os.link": _link,
}
