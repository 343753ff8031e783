"""Keep native code that we do not know from writing a changed run's state among the user's files.

Python's writes and those of known libraries are diverted. All others fail. This imports no torch.
"""

import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainmem.launch.process import landlock

_CACHED = ("huggingface", "torch", "torch_extensions", "matplotlib")
_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
# Through these a database's readers and writers take turns, as with lock.mdb or SQLite's x.db-shm.
_LOCK_TABLE = re.compile(r"(^|[-_.])(lock|shm)($|[-_.])", re.IGNORECASE)
_SHARED_AND_WRITABLE = re.compile(r"^\S+ .w.s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
_DEVICES = (Path("/dev"), Path("/proc"), Path("/sys"))


def library_caches() -> list[Path]:
    """They hold downloads and compiled code, which native code reads, and no state of a run."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    caches = [Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", name) for name in _CACHED]
    caches += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    return [folder.resolve() for folder in (*caches, home / ".triton", home / ".nv")]


def is_lock_table(path: Path) -> bool:
    return bool(_LOCK_TABLE.search(path.name))


def shared_mappings() -> list[Path]:
    """The files that this process can change by writing to its memory. Only Linux lists them."""
    maps = Path("/proc/self/maps")
    if not maps.exists():
        return []
    paths = map(Path, set(_SHARED_AND_WRITABLE.findall(os.fsdecode(maps.read_bytes()))))
    return [path for path in paths if path.is_file() and not path.is_relative_to("/dev")]


def confine(own_folders: list[Path], temporary: Path) -> None:
    """From now on, write only in `own_folders`, and where no job looks for a checkpoint."""
    folders = [*own_folders, *_DEVICES, *_folders_of_bytecode()]
    for cache in (*library_caches(), _temporary_folder(own_folders, temporary)):
        with suppress(OSError):  # only a folder that exists can be allowed
            cache.mkdir(parents=True, exist_ok=True)
        folders.append(cache)
    landlock.write_only_in(folders)


def _folders_of_bytecode() -> Iterator[Path]:
    yield Path(sysconfig.get_path("purelib"))
    yield Path(__file__).parents[2]


def _temporary_folder(own_folders: list[Path], substitute: Path) -> Path:
    """Landlock cannot leave out a part of a folder. So a job that lives in /tmp gets another."""
    usual = Path(tempfile.gettempdir()).resolve()
    named = [word.rpartition("=")[2] for word in sys.argv]
    places = [Path.cwd(), *(Path(word).resolve() for word in named if word.startswith("/"))]
    places = [place for place in places if not any(map(place.is_relative_to, own_folders))]
    if not any(place.is_relative_to(usual) for place in places):
        return usual
    tempfile.tempdir = os.environ["TMPDIR"] = str(substitute)
    return substitute
