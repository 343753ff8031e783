"""Describe a DTensor's layout in plain values, and rebuild it from one rank's shard."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainmem.errors import InputError
from trainmem.state.values import local


def is_sharded(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


def is_dtensor(tensor: Tensor) -> bool:
    """A ShardedTensor is sharded too, but has no mesh."""
    return is_sharded(tensor) and hasattr(tensor, "device_mesh")


def sharding_of(tensor: Any) -> dict[str, Any] | None:
    if not is_dtensor(tensor):
        return None
    return {
        "mesh": tensor.device_mesh.mesh.tolist(),
        "placements": list(map(repr, tensor.placements)),
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
    }


class Meshes:
    """The device meshes and placements of the live tensors. Making a mesh would be a collective."""

    def __init__(self, live: Iterable[Any]) -> None:
        sharded = [tensor for tensor in live if is_dtensor(tensor)]
        self._meshes = {tensor.device_mesh for tensor in sharded}
        self._placements = {placement for tensor in sharded for placement in tensor.placements}

    def rebuilt(self, shard: Tensor, sharding: dict[str, Any]) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        usual = (Replicate(), Partial(), *map(Shard, range(shard.ndim)))
        known = {repr(placement): placement for placement in (*usual, *self._placements)}
        mesh = next((m for m in self._meshes if m.mesh.tolist() == sharding["mesh"]), None)
        if mesh is None or not known.keys() >= set(sharding["placements"]):
            raise InputError(
                f"The checkpoint holds a tensor sharded as {', '.join(sharding['placements'])} "
                f"over the ranks {sharding['mesh']}, and this model has none such; shard it as "
                "at the save."
            )
        return DTensor.from_local(
            shard,
            mesh,
            [known[name] for name in sharding["placements"]],
            run_check=False,
            shape=torch.Size(sharding["shape"]),
            stride=tuple(sharding["stride"]),
        )
