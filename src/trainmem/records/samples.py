"""The samples of the state that a row has checksums of, whoever writes the row."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmem.state.optimizers import held_parameters, innermost
from trainmem.state.sampling import sample, spread
from trainmem.state.values import has_data, inner_tensors, local, tensors

# A change anywhere reaches every trained tensor within an update or two, so a few are enough.
_TENSORS = 6
_ELEMENTS = 64


def sample_of(group: Sequence[Tensor]) -> list[Tensor]:
    """A copy of a few elements of a few of them: one tensor for each device and dtype."""
    pieces: dict[Any, list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for shard in map(local, spread(group, _TENSORS)):
            piece = sample((inner_tensors(shard) or [shard])[0], _ELEMENTS)
            is_usual = piece.layout is torch.strided and not piece.is_quantized
            if is_usual and has_data(piece) and not inner_tensors(piece):
                pieces[piece.device, piece.dtype].append(piece.reshape(-1))
        return [torch.cat(alike) for alike in pieces.values()]


def weights_sample(optimizers: Sequence[Any]) -> list[Tensor]:
    return sample_of([weight for optimizer in optimizers for weight in held_parameters(optimizer)])


def slots_sample(optimizers: Sequence[Any]) -> list[Tensor]:
    """Every slot of the first and the last parameter of each optimizer."""
    samples = []
    for core in (core for optimizer in optimizers for core in innermost(optimizer)):
        held = held_parameters(core)
        for weight in (*held[:1], *held[-1:]):
            slots = getattr(core, "state", {}).get(weight, {})
            samples += sample_of(tensors([slots[name] for name in sorted(slots)]))
    return samples
