"""Sees the script's file operations, and stops it before one destroys a file of the user's."""

import builtins
import io
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmem.script.process.channel import Channel
from trainmem.script.protocol import MADE, Plan

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_SYSTEM = (Path("/proc"), Path("/sys"))


class Guard:
    def __init__(self, plan: Plan, channel: Channel) -> None:
        self.channel, self.knows_dir = channel, plan.knows_dir
        self.scratch, self.dir = Path(plan.scratch), Path(plan.dir)
        # What any run of this audit has made outside scratch is not the user's.
        self.made = self.scratch / MADE
        self.on_write: Callable[[Path], None] = lambda path: None
        self.on_read: Callable[[Path], None] = lambda path: None
        self.listeners: list[Callable[[str, Any], None]] = []
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.rename": self._rename,
            "os.remove": self._remove,
            "shutil.rmtree": self._remove,
            "os.rmdir": self._remove,
            "os.truncate": lambda name, length: self._changing("truncate", name),
            "os.chmod": lambda name, mode, folder: self._changing(
                "change the mode of", name, folder
            ),
            "os.chown": lambda name, *ids: self._changing("change the owner of", name, ids[-1]),
            "os.mkdir": self._mkdir,
            "os.symlink": lambda source, path, folder: self._making(_entry(path, folder)),
            "os.link": self._link,
        }

    def install(self) -> None:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in self._handlers:
                self._handlers[event](*arguments)
            for listener in self.listeners:
                listener(event, arguments)

        sys.addaudithook(hook)
        opener = io.open

        def open_guarded(file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
            opened: Any = opener(file, mode, *rest, **named)
            if "a" in mode and (path := _target(file)) and self._is_users(path) and path.is_file():
                # Appending is allowed, and a file's `truncate` raises no audit event.
                opened.truncate = lambda size=None: self._protect(path, "truncate")
            return opened

        # As a staticmethod it is not bound when a class keeps it, like the built-in.
        builtins.open = io.open = staticmethod(open_guarded)

    def reading(self, name: Any) -> None:
        if (path := _target(name)) and path.is_relative_to(self.dir):
            self.on_read(path)

    def writing(self, name: Any) -> None:
        if path := _target(name):
            if path.is_file() and (path.suffix != ".lock" or path.stat().st_size):
                self._protect(path, "overwrite")
            self._making(path)

    def check_destination(self, file: Any) -> None:
        """Without {dir} anywhere, a save would only litter the user's folder."""
        if not self.knows_dir and (path := _target(file)) and not path.exists():
            self.channel.refuse(
                f"The script saves to {path}, where the audit cannot give each run its own copy; "
                "send its output to {dir}, or pass --cwd {dir}."
            )

    def _open(self, name: Any, mode: Any, flags: int) -> None:
        if not flags & _WRITING:
            if not str(name).endswith((".py", ".pyc")):
                self.reading(name)
        elif flags & os.O_APPEND and not flags & os.O_TRUNC:
            path = _target(name)
            if path and path.is_file() and self._is_users(path):
                self.channel.note(f"Each run appended to {path}, which is outside scratch.")
            elif path:
                self._making(path)
        elif flags & os.O_EXCL:  # fails by itself if the file exists
            self._making(_target(name))
        else:
            self.writing(name)
            if not flags & os.O_TRUNC:
                self.reading(name)

    def _changing(self, verb: str, name: Any, folder: int | None = None) -> None:
        entry = _open_file(name) if isinstance(name, int) else _entry(name, folder)
        if (path := Path(os.path.realpath(entry))).is_file() or path.is_dir():
            self._protect(path, verb)

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        self._protect(_entry(source, source_folder), "rename")
        self._protect(_entry(target, target_folder), "overwrite")
        self._making(_entry(target, target_folder))

    def _mkdir(self, name: Any, mode: int, folder: int) -> None:
        if not (path := _entry(name, folder)).exists():
            self._making(path)

    def _remove(self, name: Any, folder: int | None = None) -> None:
        self._protect(_entry(name, folder), "delete")

    def _link(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        # A write through the new name would change the user's file unseen.
        self._protect(_entry(source, source_folder), "make a hard link to")
        self._making(_entry(target, target_folder))

    def _protect(self, path: Path, verb: str) -> None:
        if os.path.lexists(path) and self._is_users(path):
            self.channel.refuse(
                f"The script was stopped before it could {verb} {path}, which is outside the "
                "scratch folder; send its output to {dir}, or pass --cwd {dir} if it writes to a "
                "fixed relative path."
            )

    def _making(self, path: Path | None) -> None:
        if path is None:
            return
        if path.is_relative_to(self.dir):
            self.on_write(path)
        elif not os.path.lexists(path) and self._is_users(path):
            with self.made.open("a") as file:
                file.write(json.dumps(str(path)) + "\n")

    def _is_users(self, path: Path) -> bool:
        if "__pycache__" in path.parts or any(map(path.is_relative_to, (self.scratch, *_SYSTEM))):
            return False
        made = map(json.loads, self.made.read_text().splitlines())
        return not any(map(path.is_relative_to, made))


def _target(name: Any) -> Path | None:
    """The file that opening `name` reaches. A descriptor was seen when it was opened."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    return Path(os.path.realpath(os.fsdecode(name)))


def _entry(name: Any, folder: int | None) -> Path:
    """The directory entry itself, which may be a link, relative to an open folder if given."""
    path = Path(os.fsdecode(name))
    if folder is not None and folder >= 0:
        path = _open_file(folder) / path
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def _open_file(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))).strip("\0"))
    return Path(f"/proc/self/fd/{descriptor}")
