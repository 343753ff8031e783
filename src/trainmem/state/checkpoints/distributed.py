"""Read a `torch.distributed.checkpoint` folder through torch's reader, with no process group."""

import math
import pickle
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from trainmem.errors import InputError
from trainmem.state.checkpoints.files import load_torch, needs_pickle, reason_for
from trainmem.state.checkpoints.on_demand import OnDemand, StoredTensor


class _StandIn:
    """Takes the place of each class and function that the metadata names, and keeps its data."""

    arguments: Any
    state: Any = None

    def __new__(cls, *arguments: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names."""

    def __init__(self, file: IO[bytes], path: Path, allow_foreign: bool) -> None:
        super().__init__(file)
        self._path, self._allow_foreign = path, allow_foreign

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module.partition(".")[0] in ("torch", "pathlib") or self._allow_foreign:
            return _StandIn
        raise needs_pickle(self._path, f"{module}.{name}")


def read_distributed(path: Path, allow_pickle: bool) -> Any:
    """`path` is the folder's `.metadata`. Tensors are put together from their shards when used."""
    with path.open("rb") as file:
        metadata = _MetadataUnpickler(file, path, allow_pickle).load().state
    folder = _Folder(path.parent, metadata["storage_data"], allow_pickle)
    places = metadata.get("planner_data") or {}  # where each flat name lies in the nested value
    tree: dict[Any, Any] = {}
    for name, entry in metadata["state_dict_metadata"].items():
        *parents, last = places.get(name, (name,))
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, _Branch())
        branch[last] = folder.tensor(name, entry.state) if entry.state else folder.item(name)
    return _nested(tree)


class _Branch(dict[Any, Any]):
    """A dict or list that the save flattened, unlike one that it stored as one item."""


def _nested(branch: dict[Any, Any]) -> Any:
    entries = {k: _nested(v) if isinstance(v, _Branch) else v for k, v in branch.items()}
    # The save turns a dict's keys into text, so numbers are the positions in a list.
    is_list = entries and set(entries) == set(range(len(entries)))
    if is_list and not any(isinstance(value, StoredTensor) for value in entries.values()):
        return [entries[index] for index in range(len(entries))]
    return OnDemand(entries)


def _size(stand_in: _StandIn) -> torch.Size:
    return torch.Size(*stand_in.arguments)


class _Folder:
    def __init__(self, path: Path, storage: dict[_StandIn, _StandIn], allow_pickle: bool) -> None:
        self._path, self._allow_pickle = path, allow_pickle
        pieces = {}
        for index, place in storage.items():
            offset = index.state.get("offset")
            key = md.MetadataIndex(index.state["fqn"], None if offset is None else _size(offset))
            pieces[key] = _StorageInfo(**place.state)
        self._check_complete(list(pieces.values()))
        self._reader = FileSystemReader(path)
        self._reader.set_up_storage_reader(md.Metadata({}, storage_data=pieces), True)

    def _check_complete(self, pieces: list[_StorageInfo]) -> None:
        sizes = {file.name: file.stat().st_size for file in self._path.iterdir() if file.is_file()}
        for piece in pieces:
            if sizes.get(piece.relative_path, -1) < piece.offset + piece.length:
                raise InputError(
                    f"{self._path / piece.relative_path} is missing or truncated; gather the "
                    "files of all ranks in the folder, or use another copy."
                )

    def item(self, name: str) -> Any:
        index, nothing = md.MetadataIndex(name), torch.Size([0])
        request = ReadItem(LoadItemType.BYTE_IO, index, nothing, index, nothing, nothing)
        return load_torch(self._read([request], None), self._path, self._allow_pickle)

    def tensor(self, name: str, entry: dict[str, Any]) -> StoredTensor:
        properties, shape = entry["properties"].state, _size(entry["size"])
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        requests = []
        for chunk in entry["chunks"]:
            start, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            index, origin = md.MetadataIndex(name, start), torch.Size([0] * len(sizes))
            if math.prod(sizes):
                requests.append(ReadItem(LoadItemType.TENSOR, index, start, index, origin, sizes))
        if sum(math.prod(request.lengths) for request in requests) < math.prod(shape):
            raise InputError(f"{self._path} holds only a part of {name}; use a complete save.")
        return StoredTensor(dtype, shape, partial(self._assembled, requests, shape, dtype))

    def _assembled(self, requests: list[ReadItem], shape: torch.Size, dtype: torch.dtype) -> Any:
        try:
            return self._read(requests, torch.zeros(shape, dtype=dtype, device="cpu"))
        except Exception as error:  # a damaged shard can make the loader raise anything
            raise InputError(reason_for(self._path, error)) from None

    def _read(self, requests: list[ReadItem], target: torch.Tensor | None) -> Any:
        planner: Any = _Destination(target)
        self._reader.read_data(LoadPlan(requests), planner).wait()
        return planner.value


class _Destination:
    """The part of torch's `LoadPlanner` that its reader calls. The default one would unpickle."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def load_bytes(self, request: ReadItem, data: IO[bytes]) -> None:
        self.value = data

    def resolve_tensor(self, request: ReadItem) -> torch.Tensor:
        spans = zip(request.dest_offsets, request.lengths, strict=True)
        return self.value[tuple(slice(start, start + length) for start, length in spans)]

    def commit_tensor(self, request: ReadItem, tensor: torch.Tensor) -> None:
        """The shard was copied into a view, so it is in place already."""
