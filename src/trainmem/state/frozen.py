"""Frozen weights stay out of snapshots, unless a step turns out to change them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainmem.errors import InputError
from trainmem.state.carriers import Key
from trainmem.state.checksums import tensor_checksum
from trainmem.state.compare import identical
from trainmem.state.in_place import write_into
from trainmem.state.values import copied

BACKUP_BYTES = 32 * 2**20


class FrozenAdapter:
    """A teacher or a codebook has `requires_grad=False`, yet steps write to it.

    Small frozen weights get one backup, and a snapshot holds only those that differ from it.
    Large ones get a checksum, which can tell of a change but cannot undo it.
    """

    def __init__(self, frozen: Mapping[Key, Tensor]) -> None:
        self._frozen = frozen
        small = sum(tensor.nbytes for tensor in frozen.values()) <= BACKUP_BYTES
        self.is_large = not small
        self._backup = copied(dict(frozen)) if small else {}
        self._sums = (
            {} if small else {key: tensor_checksum(tensor) for key, tensor in frozen.items()}
        )

    def read(self) -> dict[Key, Any]:
        live = {key: self._frozen[key].detach() for key in self._backup}
        return {key: now for key, now in live.items() if not identical(now, self._backup[key])}

    def write(self, values: Mapping[Key, Any]) -> None:
        for key in self.read().keys() | (self._backup.keys() & values.keys()):
            write_into(self._frozen[key], values.get(key, self._backup[key]))

    def check(self) -> None:
        for key, before in self._sums.items():
            if before != tensor_checksum(self._frozen[key]):
                raise InputError(
                    f"Training changed the frozen weight {key.path}, which snapshots leave out "
                    "and so could not put back; reload it, and give the Learner copy_frozen=True."
                )
