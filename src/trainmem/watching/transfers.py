"""Bring small tensors to the host without making the training thread wait for their device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmem.watching.disk import Disk


class Transfer:
    """Only the training thread touches CUDA: a call from another would spoil a graph's capture."""

    def __init__(self, tensors: Sequence[Tensor], disk: Disk) -> None:
        self._groups: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if not tensor.is_cpu:
                self._groups[tensor.device, tensor.dtype].append(tensor)
        self._on_host: dict[Any, Tensor] = {}
        self._events = []
        for (device, dtype), group in self._groups.items():
            joined = torch.cat([tensor.reshape(-1) for tensor in group])
            backend = getattr(torch, device.type, None)
            if backend is None or not hasattr(backend, "Event"):
                disk.submit(self._read, (device, dtype), joined)  # nothing tells when it is done
                continue
            self._on_host[device, dtype] = joined.to("cpu", non_blocking=True)
            streams = [backend.current_stream(device)] if hasattr(backend, "current_stream") else []
            self._events.append(backend.Event())
            self._events[-1].record(*streams)

    def _read(self, group: Any, joined: Tensor) -> None:
        self._on_host[group] = joined.cpu()

    @property
    def is_done(self) -> bool:
        has_all = len(self._on_host) == len(self._groups)
        return has_all and all(event.query() for event in self._events)

    def copies(self) -> dict[int, Tensor]:
        """Once it is done: a flat copy of each tensor that was on a device, by that tensor's id."""
        copies: dict[int, Tensor] = {}
        for name, group in self._groups.items():
            pieces = self._on_host[name].split([tensor.numel() for tensor in group])
            copies.update(zip(map(id, group), pieces, strict=True))
        return copies
