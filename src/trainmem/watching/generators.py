"""Which of a job's generators training draws from."""

from typing import Any

import numpy as np
import torch

from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.state.checksums import checksum
from trainmem.state.rng import GeneratorAdapter


class Generators:
    def __init__(self) -> None:
        self._adapters: dict[str, GeneratorAdapter] = {}
        self._last: dict[str, Any] = {}
        self.drawn: set[str] = set()

    def follow(self, live: Live) -> None:
        adapters = (adapters[0] for adapters in live.adapters.values())
        self._adapters = {a.key.owner: a for a in adapters if isinstance(a, GeneratorAdapter)}

    def look(self, *, counts: bool = True) -> dict[str, Any]:
        """The state of each. Without `counts`, a draw since the last look is no sign of use."""
        adapters = self._adapters or global_adapters()
        states = {name: adapter.read()[adapter.key] for name, adapter in adapters.items()}
        for name in (states.keys() & self._last.keys()) - self.drawn if counts else ():
            if not _is_same(states[name], self._last[name]):
                self.drawn.add(name)
        self._last = states
        return states

    def checksums(self, *, of_all: bool) -> dict[str, str]:
        """Else of those in use, since most scripts leave the others unseeded."""
        return {
            f"rng:{name}": checksum(state)
            for name, state in self.look().items()
            if of_all or name in self.drawn
        }


def _is_same(first: Any, second: Any) -> bool:
    """Far faster than their checksums."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return checksum(first) == checksum(second)
    if isinstance(first[1], np.ndarray):
        return bool(first[2:] == second[2:] and np.array_equal(first[1], second[1]))
    return bool(first == second)
