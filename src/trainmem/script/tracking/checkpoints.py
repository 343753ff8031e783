"""Which files of the scratch folder are checkpoints, and which save wrote each."""

import threading
from pathlib import Path

# Zip (torch, npz), pickle, npy, gzip and HDF5. Logs and pictures start otherwise.
_MAGIC = (b"PK\x03\x04", b"\x80", b"\x93NUMPY", b"\x1f\x8b", b"\x89HDF")


def is_checkpoint(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(9)
    except OSError:
        return False
    safetensors = head[5:] == b"\0\0\0{"
    return safetensors or head.startswith(_MAGIC)


class Saves:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.touched: set[Path] = set()  # since the last look
        self.in_background: set[Path] = set()  # touched by another thread
        self.stepped_since = False  # did an optimizer step between the save and the next pass?
        self.under_way = threading.RLock()

    def written(self) -> list[str]:
        """The checkpoint files written since the last call."""
        with self.under_way:
            files, self.touched = self.pending(), set()
        return files

    def pending(self) -> list[str]:
        touched = set(self.touched)
        # A folder that was made, or renamed into place, stands for the files in it.
        folders = [path for path in touched if path.is_dir()]
        files = touched | {path for folder in folders for path in folder.rglob("*")}
        return sorted(self.name(path) for path in files if path.is_file() and is_checkpoint(path))

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))
