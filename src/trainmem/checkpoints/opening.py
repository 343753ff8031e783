"""Opens checkpoint files by mapping them into memory, and runs no code from them."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from trainmem.errors import InputError

# Enough to rebuild an array, such as NumPy's generator state, which torch refuses by default.
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


def head(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"There is no file at {path}; check the path.")
    with path.open("rb") as file:
        return file.read(9)


def is_safetensors(path: Path) -> bool:
    return head(path)[5:] == b"\0\0\0{"


def open_safetensors(path: Path) -> Any:
    if not is_safetensors(path):
        raise InputError(f"{path} is not a safetensors file; check the path.")
    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); use another copy.") from None


def load_torch(path: Path, allow_pickle: bool) -> Any:
    start = head(path)
    if not start.startswith((b"PK\x03\x04", b"\x80")):
        raise InputError(f"{path} is not a torch or safetensors checkpoint; check the path.")
    zipped = start.startswith(b"PK")
    if zipped and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated: its end is missing; use another copy.")
    try:
        with torch.serialization.safe_globals(_NUMPY):
            return torch.load(path, map_location="cpu", mmap=zipped, weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise InputError(f"{path} is damaged ({error}); use another copy.") from None
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} needs pickle for {named[1] if named else 'an object in it'}, which can run "
            "any code; pass --allow-pickle (allow_pickle=True) if you trust the file."
        ) from None
    except Exception as error:  # a foreign file can make the loader raise anything
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise InputError(f"{path} cannot be read as a torch checkpoint ({reason}).") from None
