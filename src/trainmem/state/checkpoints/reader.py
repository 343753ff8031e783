"""The one checkpoint reader, for `diff`, `from_checkpoint` and the audit."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from trainmem.errors import InputError
from trainmem.state.checkpoints import files
from trainmem.state.checkpoints.formats import format_of
from trainmem.state.checkpoints.state_file import MARK, read_state

_USUAL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
_SHARED_SUFFIXES = (".bin", ".pkl", ".pickle", ".npy", ".npz", ".tar")  # other files have them too
_METADATA, _SHARD = ".metadata", ".distcp"  # of torch.distributed.checkpoint
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")  # of Hugging Face, whose index lists the shards
_INDEX = ".index.json"


@dataclass
class Checkpoint:
    """A distributed checkpoint's whole content stands under the name of its `.metadata` file."""

    path: Path
    content: Any = None  # the nested value; for a folder, a dict of them by file
    unread: dict[str, str] = field(default_factory=dict)  # the reason, by file
    damaged: set[str] = field(default_factory=set)  # those of `unread` that are not sound
    need_pickle: set[str] = field(default_factory=set)  # those that `allow_pickle` would open

    @property
    def is_distributed(self) -> bool:
        return self.path.is_dir() and any(name.endswith(_METADATA) for name in self.content)

    def parts(self) -> dict[str, Any]:
        """The content by a name without the format: "model" for all shards of either kind."""
        if not self.path.is_dir():
            return {"": self.content}
        whole: dict[PurePosixPath, Any] = {}
        for name, value in self.content.items():
            file = PurePosixPath(name)
            joined = file.with_name(_SHARD_NUMBER.sub("", file.stem) + file.suffix)
            if name.endswith(_INDEX) and _listed(value):
                continue
            if joined != file and type(value) is dict and joined.as_posix() not in self.content:
                shards = whole.setdefault(joined, {})
                if shards.keys().isdisjoint(value):
                    shards.update(value)
                    continue
            whole[file] = value
        parts: dict[str, Any] = {}
        # Of two files with one short name, the format that Hugging Face would load keeps it.
        for file in sorted(whole, key=lambda file: (file.suffix != ".safetensors", file)):
            short = _short_name(file)
            parts[file.as_posix() if short in parts else short] = whole[file]
        return parts


def _short_name(file: PurePosixPath) -> str:
    stem = "" if file.name == _METADATA else file.stem.removeprefix("pytorch_")
    return "/".join(filter(None, (*file.parent.parts, stem)))


def _listed(index: Any) -> set[str]:
    shards = index.get("weight_map") if isinstance(index, Mapping) else None
    return set(map(str, shards.values())) if isinstance(shards, Mapping) else set()


def read_checkpoint(path: str | Path, allow_pickle: bool = False) -> Checkpoint:
    """Open a file, or all files in and below a folder. No code runs without `allow_pickle`.

    A file that cannot be read raises nothing, and is listed in `unread`.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"There is no file at {path}; check the path.")
    checkpoint, content = Checkpoint(path), {}
    root, contained = (path, list(_walk(path))) if path.is_dir() else (path.parent, [path])
    described = {file.parent for file in contained if file.name.endswith(_METADATA)}
    for file in contained:
        name = file.relative_to(root).as_posix()
        if file.suffix == _SHARD and file.parent in described:
            continue
        try:
            value = _adapter(file)(file, allow_pickle)
            _check_shards(file, value)
            content[name] = value
        except Exception as error:  # a foreign file can make a loader raise anything
            checkpoint.unread[name] = files.reason_for(file, error)
            if isinstance(error, files.NeedsPickle):
                checkpoint.need_pickle.add(name)
            # Metadata stands for other files too, so its own bytes say little.
            if not isinstance(error, files.NotOpened) or name.endswith(_METADATA):
                checkpoint.damaged.add(name)
    checkpoint.content = content if path.is_dir() else content.get(path.name)
    return checkpoint


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links to folders, which `rglob` would pass over in silence."""
    above = (*above, folder.resolve())
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _walk(entry, above)


def _check_shards(file: Path, value: Any) -> None:
    for shard in sorted(_listed(value)) if file.name.endswith(_INDEX) else ():
        if not (file.parent / shard).is_file():
            raise InputError(f"{file} lists the shard {shard}, which is missing; fetch it.")


def _adapter(file: Path) -> Callable[[Path, bool], Any]:
    if not file.is_file():
        raise InputError(f"{file} is a broken link or no regular file; check the path.")
    if file.suffix == _SHARD:
        raise InputError(
            f"{file} is one part of a distributed checkpoint; name a folder that also has its "
            f"{_METADATA}, which a save writes last."
        )
    kind = format_of(file)
    if kind == "pickle" and file.name.endswith(_METADATA):
        from trainmem.state.checkpoints.distributed import read_distributed  # slow to import

        return read_distributed
    if kind in _ADAPTERS:
        return _ADAPTERS[kind]
    if file.suffix.lower() == ".json":
        return files.read_json
    if file.suffix.lower() in _SHARED_SUFFIXES and _is_unwritten(file):
        raise InputError(f"{file} is empty, as after a save that was cut short; use another copy.")
    damaged = kind is None and file.suffix.lower() in _USUAL_SUFFIXES
    raise (InputError if damaged else files.NotOpened)(
        f"{file} is not a torch or safetensors checkpoint; check the path."
    )


def _is_unwritten(file: Path) -> bool:
    """After a power cut, a file may have its size and yet hold only zeros."""
    with file.open("rb") as stream:
        return not any(block.strip(b"\0") for block in iter(lambda: stream.read(2**16), b""))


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
