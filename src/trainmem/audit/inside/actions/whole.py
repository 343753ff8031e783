"""Checksums and figures of a state that do not depend on how it is spread over the ranks.

Each rank works on its own share alone, and the audit adds up what they send.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmem.observe.compat.pytorch import place_of_shard, unsaved_buffers
from trainmem.observe.discovery.live import Live
from trainmem.observe.fingerprint import take
from trainmem.observe.frameworks import is_library, partitions_state
from trainmem.state.carriers import TABLE, Key
from trainmem.state.checkpoints.names import plain_name
from trainmem.state.checksums import checksum
from trainmem.state.fingerprint import Entry
from trainmem.state.values import has_data, local, tensors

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


def additive_entries(live: Live) -> tuple[list[Entry], list[int | None]]:
    """The fingerprint of what a checkpoint holds, with one entry for each tensor.

    The checksums of a tensor's shards add up to that of the whole. The second list has, for each
    tensor, a sum that no order of its elements changes.
    """
    fingerprint = take(live)
    modules = live.of_kind("module").items()
    unsaved = {(owner, name) for owner, module in modules for name, _ in unsaved_buffers(module)}
    entries: dict[Key, Entry] = {}
    in_any_order = []
    for key, value in live.read().items():
        is_saved = TABLE[key.carrier].is_saved and (key.owner, key.name) not in unsaved
        if not is_saved or _is_note(fingerprint[key], live):
            continue
        for name, part in _named_parts(key, value, live):
            while key._replace(name=name) in entries:  # one optimizer may hold two alike models
                name += "'"
            entry = fingerprint[key]._replace(key=key._replace(name=name), spread="replicated")
            entries[entry.key], total = _with_sums(entry, part)
            in_any_order.append(total)
    return list(entries.values()), in_any_order


def _is_note(entry: Entry, live: Live) -> bool:
    key = entry.key
    if key.carrier == "schedule" and key.name.startswith("param_groups"):
        return True  # the rates are compared at each step
    if key.carrier == "optimizer" and entry.role == "plain":
        return is_library(type(live.objects.get(key.owner)).__module__)
    return entry.role == "cache"


def _named_parts(key: Key, value: Any, live: Live) -> list[tuple[str, Any]]:
    if key.owner in live.variables:
        return [(f"tensor {number}", tensor) for number, tensor in enumerate(tensors(value))]
    # An optimizer names a weight by a path from the script's variable, and wrappers add to it.
    name = key.name.partition(".")[2] if key.carrier == "optimizer" else key.name
    return [(plain_name(name), value)]


def _with_sums(entry: Entry, value: Any) -> tuple[Entry, int | None]:
    if not isinstance(value, Tensor):
        return entry, None
    is_dense = value.ndim and value.layout is torch.strided and has_data(value)
    if not is_dense or type(local(value)) not in (Tensor, torch.nn.Parameter):
        return entry._replace(checksum=checksum(value)), None
    starts, is_first_copy = place_of_shard(value)
    ordered = unordered = 0
    if is_first_copy:
        ordered, unordered = _sums(local(value).detach(), starts, value.shape)
    if local(value) is not value:
        entry = entry._replace(spread="shard")
    return entry._replace(checksum=str(ordered)), unordered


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
    for weight in weights:
        if not (has_data(weight) and place_of_shard(weight)[1]):
            continue  # another rank counts it
        for chunk in local(weight).detach().reshape(-1).split(_CHUNK):
            values = chunk.cpu().double()
            for index, frequency in enumerate(_FREQUENCIES):
                totals[index] += float(torch.sin(frequency * values).sum())
    return totals
