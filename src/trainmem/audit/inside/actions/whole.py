"""Checksums and figures of a state that do not depend on how it is spread over the ranks.

Each rank works on its own share alone, and the audit adds up what they send.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmem.launch.events import Piece, Spread
from trainmem.observe.compat.pytorch import SCHEDULER_NOTES, place_of_shard, unsaved_buffers
from trainmem.observe.discovery.live import Live
from trainmem.observe.frameworks import is_library, partitions_state
from trainmem.state.carriers import Key
from trainmem.state.checkpoints.names import plain_name
from trainmem.state.checksums import checksum
from trainmem.state.values import has_data, local, tensors

_COMPARED = ("weights", "buffers", "optimizer", "schedule", "scaler", "average")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**20  # elements
# Sums of sin(k × weight) move with an update as random projections of it would, in any order.
_FREQUENCIES = (3, 7, 13, 23, 37, 53, 71, 97)


def is_flat(live: Live) -> bool:
    """FSDP1 and DeepSpeed cut flattened groups of tensors, at places that cannot be known."""
    optimizers = live.of_kind("optimizer").values()
    if any(partitions_state(type(optimizer).__module__) for optimizer in optimizers):
        return True
    parts = (part for module in live.of_kind("module").values() for part in module.modules())
    return any(
        getattr(getattr(part, "sharding_strategy", None), "name", "NO_SHARD") != "NO_SHARD"
        for part in parts
    )


def pieces(live: Live) -> list[Piece]:
    flat = is_flat(live)
    modules = live.of_kind("module").items()
    caches = {(owner, name) for owner, module in modules for name, _ in unsaved_buffers(module)}
    found = []
    for key, value in live.read().items():
        if (
            key.carrier in _COMPARED
            and (key.owner, key.name) not in caches
            and not _is_note(key, live)
        ):
            held = tensors(value) if key.owner in live.variables else [value]
            found += [_piece(key, number, each, flat) for number, each in enumerate(held)]
    return found


def _is_note(key: Key, live: Live) -> bool:
    if key.carrier == "schedule":
        return key.name in SCHEDULER_NOTES or key.name.startswith(
            "param_groups"
        )  # seen at each step
    is_attribute = key.carrier == "optimizer" and not key.name
    return is_attribute and is_library(type(live.objects.get(key.owner)).__module__)


def _piece(key: Key, number: int, value: Any, flat: bool) -> Piece:
    # An optimizer names a weight by a path from the script's variable, and wrappers add to it.
    name = plain_name(key.name.partition(".")[2] if key.carrier == "optimizer" else key.name)
    place = (key.carrier, key.owner, f"{name}:{key.slot}:{number}", key.slot)
    if not (isinstance(value, Tensor) and value.ndim and value.layout is torch.strided):
        return Piece(*place, "whole", checksum(value))
    if not has_data(value) or type(local(value)) not in (Tensor, torch.nn.Parameter):
        return Piece(*place, "whole", checksum(value))
    starts, is_first_copy = place_of_shard(value)
    spread: Spread = "shard" if local(value) is not value else "whole"
    if flat and key.carrier in ("weights", "optimizer"):
        spread = "flat"
    ordered, unordered = (
        _sums(local(value).detach(), starts, value.shape) if is_first_copy else (0, 0)
    )
    return Piece(*place, spread, ordered, unordered)


def _sums(shard: Tensor, starts: Sequence[int], shape: Sequence[int]) -> tuple[int, int]:
    """Of its elements' bits, with a weight for each place in the whole tensor, and without."""
    if shard.is_complex():
        shard = shard.real + shard.imag
    ordered = unordered = 0
    rows = max(1, _CHUNK // max(1, math.prod(shard.shape[1:])))
    for first in range(0, len(shard), rows):
        bits = (
            shard[first : first + rows].cpu().contiguous().view(_BITS[shard.element_size()]).long()
        )
        index = torch.zeros((), dtype=torch.int64)
        for size, whole, start in zip(
            bits.shape, shape, (starts[0] + first, *starts[1:]), strict=True
        ):
            index = index[..., None] * whole + torch.arange(start, start + size)
        ordered += int((bits * (index * index * 2654435762 + 2 * index + 1)).sum())
        unordered += int(bits.sum())
    return ordered % 2**64, unordered % 2**64


def projections(weights: Sequence[Tensor]) -> list[float]:
    """This rank's part. Padding adds nothing, since sin(0) is 0."""
    totals = [0.0] * len(_FREQUENCIES)
    for weight in (each for each in weights if has_data(each) and place_of_shard(each)[1]):
        for chunk in local(weight).detach().reshape(-1).split(_CHUNK):
            values = chunk.cpu().double()
            for index, frequency in enumerate(_FREQUENCIES):
                totals[index] += float(torch.sin(frequency * values).sum())
    return totals
