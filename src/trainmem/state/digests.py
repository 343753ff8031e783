"""A digest stands for a large tensor or array where it is only compared, and need not be kept."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.state.checksums import checksum
from trainmem.state.values import local


@dataclass(frozen=True)
class Digest:
    checksum: str
    shape: tuple[int, ...]  # of this rank's shard
    dtype: str

    @classmethod
    def of(cls, value: Tensor | np.ndarray) -> "Digest":
        return cls(checksum(value), *_form(value))

    def stands_for(self, value: Any) -> bool:
        if not isinstance(value, Tensor | np.ndarray):
            return bool(self == value)
        return _form(value) == (self.shape, self.dtype) and checksum(value) == self.checksum


def _form(value: Tensor | np.ndarray) -> tuple[tuple[int, ...], str]:
    shard = local(value) if isinstance(value, Tensor) else value
    return tuple(shard.shape), str(shard.dtype).removeprefix("torch.")
