"""Which files have appeared or changed in some folders, since they were listed."""

import os
import stat
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

# The bounds keep a data set on a slow disk from taking hours.
_MOST_ENTRIES = 200_000
_MOST_IN_A_NAMED_FOLDER = 20_000
_MOST_IN_ANOTHER = 500
_SYSTEM = ("/dev", "/proc", "/sys")

Stamp = tuple[int, int, int]


def stamp_of(path: Path) -> Stamp | None:
    """It changes with each write. None for what holds nothing, such as a socket."""
    try:
        status = path.stat()
    except OSError:
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Listing:
    """Of each place with all below it, nearest first, and of what lies beside a file."""

    def __init__(
        self, working_folder: Path, named: Iterable[Path], matters: Callable[[Path], bool]
    ) -> None:
        self._matters = matters
        self._stamps: dict[Path, Stamp | None] = {}  # of files, and of crowded folders
        self._names: dict[Path, set[str]] = {}  # in each other folder
        self._absent: set[Path] = set()
        self._entries_left = _MOST_ENTRIES
        self._working_folder = _real(working_folder)
        # Every program on the machine writes in these.
        self._common = {Path("/"), _real(Path("/tmp")), _real(Path(tempfile.gettempdir()))}
        self._common.discard(self._working_folder)
        places = list(dict.fromkeys([self._working_folder, *map(_real, named)]))
        self._note_trees(list(filter(self._is_listed_in_depth, places)))
        for place in filter(self._may_hold_output, places):
            self._note_beside(place)

    def _note_trees(self, roots: list[Path]) -> None:
        ahead = deque((root, _MOST_IN_A_NAMED_FOLDER) for root in roots)
        while ahead and self._entries_left > 0:
            ahead += [(inner, _MOST_IN_ANOTHER) for inner in self._note(*ahead.popleft())]

    def _note_beside(self, place: Path) -> None:
        """A name may be only the start of the one that is written to."""
        if os.path.isdir(place):  # noqa: PTH112
            self._note(place, _MOST_IN_ANOTHER)
            return
        if os.path.lexists(place):
            self._stamps[place] = stamp_of(place)
        else:
            self._absent.add(place := _first_absent(place))
        if self._may_hold_output(place.parent):
            self._note(place.parent, _MOST_IN_ANOTHER)

    def _is_listed_in_depth(self, path: Path) -> bool:
        is_home = path == _real(Path(os.path.expanduser("~"))) != self._working_folder  # noqa: PTH111
        return os.path.isdir(path) and not is_home and self._may_hold_output(path)  # noqa: PTH112

    def _may_hold_output(self, path: Path) -> bool:
        is_system = any(map(path.is_relative_to, _SYSTEM)) and Path("/dev/shm") not in path.parents
        return not is_system and path not in self._common and self._matters(path)

    def _note(self, folder: Path, most: int) -> list[Path]:
        """Returns the folders in it that are to be listed too."""
        if folder in self._names or folder in self._stamps:
            return []
        entries = _entries(folder, most + 1)
        self._entries_left -= len(entries)
        if len(entries) > most:  # its own time still shows a new file
            self._stamps[folder] = stamp_of(folder)
            return []
        self._names[folder] = {entry.name for entry in entries}
        folders = []
        for entry in entries:
            path = folder / entry.name
            if not os.path.isdir(path):  # noqa: PTH112
                self._stamps[path] = stamp_of(path)
            elif not entry.name.startswith("."):
                folders.append(_real(path))
        return list(filter(self._may_hold_output, folders))

    def size_before(self, path: Path) -> int:
        stamp = self._stamps.get(path)
        return stamp[1] if stamp else 0

    def changed(self) -> list[Path]:
        paths = [path for path, old in self._stamps.items() if stamp_of(path) not in (old, None)]
        new = set(self._absent)
        for folder, names in self._names.items():
            new.update(folder / entry.name for entry in _entries(folder) if entry.name not in names)
        for path in new:
            paths += self._files_in(path)
        return sorted(filter(self._matters, set(paths)))

    def _files_in(self, path: Path) -> Iterator[Path]:
        if os.path.islink(path) or os.path.isfile(path):  # noqa: PTH113, PTH114
            yield path
        elif self._matters(path):
            for entry in _entries(path):
                yield from self._files_in(path / entry.name)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _first_absent(path: Path) -> Path:
    while not os.path.lexists(path.parent):
        path = path.parent
    return path


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []
