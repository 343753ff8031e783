"""What the runs have created outside scratch, and so is not the user's. This imports no torch."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from trainmem.launch.process.overlay import lifted
from trainmem.observe.tracking import files


class PathSet:
    """Shared by all processes and machines. One file for each path makes a look-up one `stat`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, path: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file(path).write_bytes(os.fsencode(path))

    def discard(self, path: Path) -> None:
        self._file(path).unlink(missing_ok=True)

    def __contains__(self, path: Path) -> bool:
        return self._file(path).exists()

    def covers(self, path: Path) -> bool:
        """Is it in the set, or inside a folder that is?"""
        return any(place in self for place in (path, *path.parents))

    def paths(self) -> list[Path]:
        names = (file.read_bytes() for file in self._folder.glob("*"))
        return sorted(Path(os.fsdecode(name)) for name in names if name)

    def _file(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()


class MadePaths:
    def __init__(self, scratch: Path) -> None:
        # A folder in here may also hold what other jobs have put there.
        self.entries = PathSet(scratch / "made" / "entries")
        # Folders that no other job knows of, so that all in them is the runs' own.
        self.whole = PathSet(scratch / "made" / "whole")
        # What `tempfile` has made in its own folder, where no job would look for a checkpoint.
        self.temporary = PathSet(scratch / "made" / "temporary")
        # Empty folders that stand for private ones of a changed run.
        self.placeholders = PathSet(scratch / "made" / "placeholders")

    def __contains__(self, path: Path) -> bool:
        return path in self.entries or self.whole.covers(path)

    def remove_placeholders(self) -> None:
        """`rmdir` fails if anyone has put something there."""
        with lifted(), files.untold():
            for folder in reversed(self.placeholders.paths()):
                with suppress(OSError):
                    folder.rmdir()
                self.placeholders.discard(folder)
                self.entries.discard(folder)
