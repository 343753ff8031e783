"""What is read at every update: a sample of the state, the generators and the loss."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import AccessPath, Scope
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.state.checksums import checksum, checksums
from trainmem.state.optimizers import held_parameters, innermost
from trainmem.state.rng import GeneratorAdapter
from trainmem.state.values import has_data, local, tensors

# A change anywhere reaches every trained tensor within an update or two, so a few are enough.
_TENSORS, _VALUES = 6, 64
SAMPLE = ".sample"


class Sampler:
    """Keeps no module or optimizer alive."""

    def __init__(self) -> None:
        self._optimizers: dict[str, weakref.ref[Any]] = {}
        self._buffers: list[tuple[weakref.ref[nn.Module], str]] = []
        self._model = "model"
        self._generators: dict[str, GeneratorAdapter] = {}
        self._copies: dict[str, AccessPath] = {}
        self._last: dict[str, str] = {}
        self._looks: Counter[str] = Counter()
        self._changes: Counter[str] = Counter()
        self.drawn: set[str] = set()  # the generators that training uses

    def follow(self, live: Live, is_shared: Callable[[str], bool]) -> None:
        """`is_shared(owner)` tells a module whose buffers come from another rank."""
        self._optimizers = {
            name: weakref.ref(each) for name, each in live.of_kind("optimizer").items()
        }
        held = {id(p) for each in self.optimizers for p in held_parameters(each)}
        modules = live.of_kind("module").items()
        trained = {name: m for name, m in modules if not held.isdisjoint(map(id, m.parameters()))}
        self._model = next(iter(trained), "model")
        self._buffers = _spread(
            [
                (weakref.ref(part), name)
                for owner, module in trained.items()
                for part in (() if is_shared(owner) else module.modules())
                for name in sorted(part._buffers.keys() - part._non_persistent_buffers_set)
            ]
        )
        adapters = (adapters[0] for adapters in live.adapters.values())
        self._generators = {a.key.owner: a for a in adapters if isinstance(a, GeneratorAdapter)}
        copies = live.layout.weight_copies & live.variables.keys()
        self._copies = {path: live.variables[path].access_paths[0] for path in sorted(copies)}

    @property
    def optimizers(self) -> list[Any]:
        return [
            each for each in (known() for known in self._optimizers.values()) if each is not None
        ]

    @property
    def averages(self) -> list[str]:
        """The best weights so far change now and then, and an average at nearly every update."""
        return [path for path, looks in self._looks.items() if 2 * self._changes[path] > looks]

    def look_at_generators(self, *, counts: bool = True) -> dict[str, str]:
        """Without `counts`, what has been drawn since the last look is no sign of use."""
        states = {
            f"rng:{name}": checksum(next(iter(adapter.read().values())))
            for name, adapter in (global_adapters() | self._generators).items()
        }
        if counts:
            moved = (name for name, state in states.items() if self._last.get(name, state) != state)
            self.drawn.update(name.removeprefix("rng:") for name in moved)
        self._last |= states
        return states

    def read(self, losses: Sequence[Tensor] = ()) -> tuple[dict[str, str], float | None]:
        """The checksums and the loss, for one read of the device each."""
        groups = self._groups()
        scope = Scope() if self._copies else None
        for path, access_path in self._copies.items():
            groups[f"average:{path}"] = _spread(tensors(scope and scope.get(access_path)))
        samples = [[_sample(tensor) for tensor in group] for group in groups.values()]
        state = dict(zip((name + SAMPLE for name in groups), checksums(samples), strict=True))
        for path in self._copies:
            name = f"average:{path}{SAMPLE}"
            if losses and name in self._last:
                self._looks[path] += 1
                self._changes[path] += self._last[name] != state[name]
            # A resume's loaded checkpoint is such a copy too, so these stay out of the record.
            self._last[name] = state.pop(name)
        loss = (
            float(torch.stack([each.reshape(()).float() for each in losses]).sum())
            if losses
            else math.nan
        )
        return state | self.look_at_generators(), loss if math.isfinite(loss) else None

    def _groups(self) -> dict[str, list[Tensor]]:
        groups = {
            f"weights:{self._model}": _spread(
                [p for o in self.optimizers for p in held_parameters(o)]
            )
        }
        slots = (
            getattr(core, "state", {}).get(parameter, {})
            for optimizer in self.optimizers
            for core in innermost(optimizer)
            for parameter in _spread(held_parameters(core))
        )
        groups[f"optimizer:{next(iter(self._optimizers), 'optimizer')}"] = tensors(
            [[each[name] for name in sorted(each)] for each in slots]
        )
        modules = ((known(), name) for known, name in self._buffers)
        groups[f"buffers:{self._model}"] = tensors(
            [m._buffers[name] for m, name in modules if m is not None]
        )
        return groups


def _spread(items: list[Any]) -> list[Any]:
    return items[:: 1 + len(items) // _TENSORS]


def _sample(tensor: Tensor) -> Tensor | None:
    shard = local(tensor).detach()
    is_plain = type(shard) is Tensor and shard.layout is torch.strided and has_data(shard)
    if not is_plain:
        return None
    # By index, since flattening a tensor that is not contiguous would copy all of it.
    while shard.ndim > 1 and shard.numel() > _VALUES and not shard.is_contiguous():
        shard = shard[len(shard) // 2]
    return shard.reshape(-1)[:: (shard.numel() // _VALUES) | 1]
