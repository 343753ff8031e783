"""Snapshots of the script's state, and the folder in which a run leaves them for later runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainmem.observe.discovery.layout import Layout
from trainmem.observe.fingerprint import Fingerprint
from trainmem.state.carriers import Key
from trainmem.state.values import HOME, local, map_leaves


@dataclass
class Snapshot:
    layout: Layout
    values: dict[Key, Any]
    at_start: Fingerprint  # at the first update


class Store:
    """One rank's files in one run's folder. They hold shards, and are read onto the CPU."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder = Path(folder, f"rank-{rank}")

    def put(self, name: str, value: Any) -> int:
        """Returns the bytes written."""
        self._folder.mkdir(exist_ok=True)
        if isinstance(value, Snapshot):
            value = Snapshot(value.layout, map_leaves(_portable, value.values), value.at_start)
        with (self._folder / name).open("wb") as file:
            torch.save(map_leaves(_portable, value), file)
            return file.tell()

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def get(self, name: str) -> Any:
        """Read what an earlier run's watcher wrote. No file of the script's is read this way."""
        if not self.has(name):
            return None
        return torch.load(self._folder / name, map_location="cpu", mmap=True, weights_only=False)

    def names(self, pattern: str) -> list[str]:
        return [path.name for path in self._folder.glob(pattern)]


def _portable(leaf: Any) -> Any:
    """A tensor's own shard. It notes its device, to which a copy of it goes back."""
    if not isinstance(leaf, Tensor):
        return leaf
    home = getattr(leaf, HOME, leaf.device)
    shard = local(leaf).detach()
    if shard.is_meta:
        return shard
    plain = type(shard) is Tensor and shard.layout is torch.strided
    if not plain or shard.untyped_storage().nbytes() > 2 * shard.nbytes:
        shard = shard.to("cpu", copy=True)  # a batch may be a view of the whole data set
    if home.type != "cpu":
        setattr(shard, HOME, home)
    return shard
