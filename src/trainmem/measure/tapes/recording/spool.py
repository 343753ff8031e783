"""Let recorded batches wait on disk, so that memory does not grow with a recording's length."""

import mmap
import os
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor

from trainmem.measure.tapes.calls import Constant
from trainmem.observe.compat.python import release_free_memory

_IN_MEMORY = 2**25  # bytes of the first batches, and of those that were last read
_FILE = 2**28  # bytes of one file, which takes room only where it is written
_ALIGNMENT = 64


class Spool:
    """Its files have no names, so they go with the process, however that ends."""

    def __init__(self, folder: str | None) -> None:
        self.bytes = 0  # of all constants that it was given
        self._folder = folder
        self._maps: list[mmap.mmap] = []
        self._descriptor = -1
        self._end = 0  # of what the last file holds
        self._used = 0

    def keep(self, constants: Iterable[Constant]) -> None:
        for constant in constants:
            value = constant.value
            if constant.is_spooled or type(value) is not Tensor or value.layout != torch.strided:
                continue
            constant.is_spooled = True
            self.bytes += value.nbytes
            if self.bytes > _IN_MEMORY and value.numel() and not value.is_quantized:
                constant.value = self._written(value)
                self.note_use(value.nbytes)

    def _written(self, value: Tensor) -> Tensor:
        raw = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        if not self._maps or self._end + len(raw) > len(self._maps[-1]):
            self._open(max(_FILE, len(raw)))
        start, done = self._end, 0
        # Not through the map, where a full disk would end the process with no message.
        while done < len(raw):
            done += os.pwrite(self._descriptor, raw[done:].data, start + done)
        self._end += len(raw) + -len(raw) % _ALIGNMENT
        count = len(raw) // value.element_size()
        flat = torch.frombuffer(self._maps[-1], dtype=value.dtype, count=count, offset=start)
        return flat.as_strided(value.shape, value.stride(), value.storage_offset())

    def _open(self, size: int) -> None:
        self.close()
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.truncate(size)
            self._maps.append(mmap.mmap(file.fileno(), size))
            self._descriptor = os.dup(file.fileno())
        self._end = 0

    def close(self) -> None:
        """What was kept can still be read."""
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def note_use(self, size: int) -> None:
        """Hand pages back from time to time, or they would count as this process's memory."""
        self._used += size
        if self._used > _IN_MEMORY:
            self._used = 0
            release_free_memory()
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)
