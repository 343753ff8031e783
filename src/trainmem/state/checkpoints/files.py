"""Read one torch, pickle, NumPy, safetensors or JSON file, memory-mapped where it can be."""

import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from trainmem.errors import InputError

_ARRAY_BUILDERS: list[Any] = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
# Enough to rebuild an array, such as NumPy's generator state, which torch refuses by default.
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    *_ARRAY_BUILDERS,
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _ARRAY_BUILDERS),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]


class NotOpened(InputError):
    """The file may be sound, but it needs pickle or has a format that is not read here."""


class NeedsPickle(NotOpened):
    pass


def needs_pickle(path: Path, what: str = "an object in it") -> NeedsPickle:
    return NeedsPickle(
        f"{path} needs pickle for {what}, which can run any code; pass --allow-pickle "
        "(allow_pickle=True) if you trust the file."
    )


def read_zip(path: Path, allow_pickle: bool) -> Any:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated: its end is missing; use another copy.")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if all(name.endswith(".npy") for name in names):
        return read_numpy(path, allow_pickle)
    if not any(name.endswith("data.pkl") for name in names):
        raise NotOpened(f"{path} is a zip archive, but not a torch checkpoint; unpack it.")
    return load_torch(path, path, allow_pickle, mmap=True)


def read_pickle(path: Path, allow_pickle: bool) -> Any:
    with path.open("rb") as file:
        if torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32):
            return load_torch(path, path, allow_pickle)
        if not allow_pickle:
            raise needs_pickle(path, "all of it")
        file.seek(0)
        return pickle.load(file)


def load_torch(source: Path | IO[bytes], path: Path, allow_pickle: bool, mmap: bool = False) -> Any:
    """`source` is the file at `path`, or a part of it."""
    # On leaving, `safe_globals` removes all that it was given, also what the user had allowed.
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals(
            [numpy_type for numpy_type in _NUMPY if numpy_type not in allowed]
        ):
            return torch.load(source, map_location="cpu", mmap=mmap, weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise (needs_pickle(path, named[1]) if named else needs_pickle(path)) from None


def read_numpy(path: Path, allow_pickle: bool) -> Any:
    try:
        loaded = np.load(path, allow_pickle=allow_pickle)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise needs_pickle(path, "an array of objects") from None
        raise


def open_safetensors(path: Path) -> Any:
    import safetensors  # an audited script is only promised to need torch and NumPy

    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); use another copy.") from None


def read_json(path: Path, allow_pickle: bool) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is truncated or damaged; use another copy.") from None


def reason_for(path: Path, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"{path} cannot be read as a checkpoint ({cause})."
