"""Where snapshots live: on the model's device, in CPU memory or on disk."""

import mmap
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor

from trainmem.state.values import HOME, copied, has_data, map_leaves, tensors

PLACES = ("device", "cpu", "disk")
_WORTH_A_FILE = 4096  # bytes; smaller tensors stay in memory


class Place:
    """Makes the copies that a snapshot consists of. They are ordinary tensors in every place."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def copy(self, value: Any) -> Any:
        if self.name == "device":
            return copied(value)
        mapped = self._to_disk(value) if self.name == "disk" else {}

        def offloaded(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and has_data(leaf)):
                return copied(leaf)
            kept = mapped[id(leaf)] if id(leaf) in mapped else leaf.detach().to("cpu", copy=True)
            setattr(kept, HOME, leaf.device)
            return kept

        return map_leaves(offloaded, value)

    def _to_disk(self, value: Any) -> dict[int, Tensor]:
        """Map one nameless file, which vanishes with its last tensor, also after `kill -9`."""
        large = [
            tensor
            for tensor in tensors(value)
            if tensor.layout == torch.strided
            and tensor.nbytes >= _WORTH_A_FILE
            and has_data(tensor)
        ]
        if not large:
            return {}
        layouts = []
        with tempfile.TemporaryFile() as file:
            for tensor in large:
                dense = tensor.detach().to("cpu", copy=True)
                layouts.append((file.tell(), dense.stride()))
                file.write(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % 64))
            file.flush()
            pages = mmap.mmap(file.fileno(), 0)
        self._maps.add(pages)
        return {
            id(tensor): torch.frombuffer(
                pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset
            ).as_strided(tensor.shape, stride)
            for tensor, (offset, stride) in zip(large, layouts, strict=True)
        }

    def release(self) -> None:
        """Free the memory of the pages that were read. The files keep their content."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for pages in self._maps:
                pages.madvise(mmap.MADV_DONTNEED)
