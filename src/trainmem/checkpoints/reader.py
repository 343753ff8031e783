"""The one checkpoint reader, for `diff`, `from_checkpoint` and the audit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmem.checkpoints import files
from trainmem.checkpoints.formats import format_of
from trainmem.checkpoints.state_file import MARK, read_state
from trainmem.errors import InputError

_USUAL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".distcp")


@dataclass
class Checkpoint:
    path: Path
    content: Any = None  # the nested value; for a folder, a dict of them by file
    unread: dict[str, str] = field(default_factory=dict)  # the reason, by file
    damaged: set[str] = field(default_factory=set)  # those of `unread` that are not sound


def read_checkpoint(path: str | Path, allow_pickle: bool = False) -> Checkpoint:
    """Open a file, or all files in and below a folder. No code runs without `allow_pickle`.

    A file that cannot be read raises nothing, and is listed in `unread`.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"There is no file at {path}; check the path.")
    checkpoint, content = Checkpoint(path), {}
    for name, file in (_files(path) if path.is_dir() else {path.name: path}).items():
        try:
            content[name] = _adapter(file)(file, allow_pickle)
        except Exception as error:  # a foreign file can make a loader raise anything
            checkpoint.unread[name] = _reason(file, error)
            if not isinstance(error, files.NotOpened):
                checkpoint.damaged.add(name)
    checkpoint.content = content if path.is_dir() else content.get(path.name)
    return checkpoint


def _files(folder: Path) -> dict[str, Path]:
    found = (file for file in sorted(folder.rglob("*")) if not file.is_dir())
    return {file.relative_to(folder).as_posix(): file for file in found}


def _adapter(file: Path) -> Callable[[Path, bool], Any]:
    kind = format_of(file) if file.is_file() else None
    if kind in _ADAPTERS:
        return _ADAPTERS[kind]
    if file.suffix.lower() == ".json":
        return files.read_json
    damaged = kind is None and file.suffix.lower() in _USUAL_SUFFIXES
    raise (InputError if damaged else files.NotOpened)(
        f"{file} is not a torch or safetensors checkpoint; check the path."
    )


def _read_safetensors(path: Path, allow_pickle: bool) -> Any:
    file = files.open_safetensors(path)
    if MARK in (file.metadata() or {}):
        return read_state(path)
    return {name: file.get_tensor(name) for name in list(file.keys())}


_ADAPTERS: dict[str | None, Callable[[Path, bool], Any]] = {
    "zip": files.read_zip,
    "pickle": files.read_pickle,
    "npy": files.read_numpy,
    "safetensors": _read_safetensors,
}


def _reason(file: Path, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = str(error).partition("\n")[0][:120] or type(error).__name__
    return f"{file} cannot be read as a checkpoint ({cause})."
