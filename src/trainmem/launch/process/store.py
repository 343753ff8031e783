"""Snapshots of the script's state, and the folder in which a run leaves them for later runs.

Of a large state, a snapshot has only digests. The full values that a repair needs go into a pool
that a run's ranks share, so a value is kept once, however many ranks or snapshots have it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.launch.protocol import POOL
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live
from trainmem.observe.fingerprint import take
from trainmem.state.carriers import Key
from trainmem.state.digests import Digest
from trainmem.state.fingerprint import Fingerprint
from trainmem.state.values import HOME, has_data, leaves, local, map_leaves, meta_like

SMALL = 2**24  # bytes of state, up to which everything is kept in full
_WORTH_A_DIGEST = 2**16  # bytes of one tensor


@dataclass
class Snapshot:
    """The fingerprint says whether another state differs, and the values put it right."""

    layout: Layout
    values: dict[Key, Any]
    fingerprint: Fingerprint
    at_start: Fingerprint  # at the first update

    @classmethod
    def of(cls, live: Live, at_start: Fingerprint) -> "Snapshot":
        """Its values may alias live tensors."""
        values = live.read()
        fingerprint = {key: entry for key, entry in take(live, at_start).items() if key in values}
        return cls(live.layout, values, fingerprint, at_start)


def size_of(value: Any) -> int:
    """The bytes of its tensors and arrays on this rank."""
    arrays = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray))
    shards = (local(array) if isinstance(array, Tensor) else array for array in arrays)
    return sum(int(np.prod(shard.shape)) * shard.dtype.itemsize for shard in shards)


class SnapshotStore:
    """One rank's files in one run's folder. They hold shards, and are read onto the CPU."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder = Path(folder, f"rank-{rank}")
        self._pool = Path(folder, POOL)

    def put(self, name: str, value: Any, *, pooled_as: str = "") -> int:
        """Returns its bytes. With `pooled_as`, large tensors go into the pool under that name."""
        size = size_of(value)
        if pooled_as and size > SMALL:
            value = self._digested(value, pooled_as, keep=True)
        _save(map_leaves(_portable, value), self._folder / name)
        return size

    def get(self, name: str, *, pooled_as: str = "") -> Any:
        """Read what an earlier run's watcher wrote. No file of the script's is read this way."""
        if not self.has(name):
            return None
        value = _load(self._folder / name)
        return self._resolved(value, pooled_as) if pooled_as else value

    def put_snapshot(self, name: str, snapshot: Snapshot, in_full: Callable[[Key], bool]) -> None:
        values = snapshot.values
        if size_of(values) > SMALL:
            values = {
                key: self._digested(v, key.path, keep=in_full(key)) for key, v in values.items()
            }
        _save(replace(snapshot, values=map_leaves(_portable, values)), self._folder / name)

    def get_snapshot(self, name: str) -> Snapshot | None:
        if (snapshot := self.get(name)) is None:
            return None
        values = {key: self._resolved(value, key.path) for key, value in snapshot.values.items()}
        return replace(snapshot, values=values)

    def has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def names(self, pattern: str) -> list[str]:
        return [path.name for path in self._folder.glob(pattern)]

    def _in_pool(self, name: str, digest: Digest) -> Path:
        # With the name in it, two different tensors do not meet by a chance in their checksums.
        return self._pool / hashlib.blake2b(f"{name}{digest}".encode(), digest_size=12).hexdigest()

    def _digested(self, value: Any, name: str, *, keep: bool) -> Any:
        count = 0

        def digest(leaf: Any) -> Any:
            nonlocal count
            if size_of(leaf) < _WORTH_A_DIGEST:
                return leaf
            count += 1
            result = Digest.of(leaf)
            if keep:
                _save_once(leaf, self._in_pool(f"{name}#{count}", result))
            return result

        return map_leaves(digest, value)

    def _resolved(self, value: Any, name: str) -> Any:
        count = 0

        def resolve(leaf: Any) -> Any:
            nonlocal count
            if not isinstance(leaf, Digest):
                return leaf
            count += 1
            file = self._in_pool(f"{name}#{count}", leaf)
            return _load(file) if file.exists() else leaf

        return map_leaves(resolve, value)


def _save(value: Any, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as opened:
        torch.save(value, opened)


def _save_once(leaf: Any, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    try:
        file.touch(exist_ok=False)
    except FileExistsError:
        return  # another rank has the same value, or an earlier snapshot had
    # Each rank has another device of that type, and takes its current one.
    _save(_portable(leaf, note_home=False), file)


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=False)


def _portable(leaf: Any, note_home: bool = True) -> Any:
    """A tensor's own shard. It notes its device, to which a copy of it goes back."""
    if not isinstance(leaf, Tensor):
        return leaf
    if not has_data(leaf):
        return meta_like(local(leaf))
    home = getattr(leaf, HOME, leaf.device)
    shard = local(leaf)
    is_plain = type(shard) in (Tensor, torch.nn.Parameter) and shard.layout is torch.strided
    # A batch may be a view of the whole data set. Nor can torch save two dtypes of one storage.
    if not is_plain or shard.untyped_storage().nbytes() != shard.nbytes or shard.nbytes <= SMALL:
        shard = shard.detach().to("cpu", copy=True)
    shard = shard.detach()
    if home.type != "cpu":
        setattr(shard, HOME, home if note_home else torch.device(home.type))
    return shard
