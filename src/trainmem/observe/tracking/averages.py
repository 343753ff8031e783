"""Follow the averages of the weights, such as an EMA, from update to update."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import MISSING, AccessPath, Scope, follow
from trainmem.observe.discovery.layout import Layout
from trainmem.state.checksums import combined, tensor_checksums
from trainmem.state.in_place import address
from trainmem.state.values import tensors


class Averages:
    """Follows the copies of the weights, and notices which of them move like an average.

    A kept copy of the best weights, or a checkpoint's dict, is one that does not.
    """

    def __init__(self, access_paths: dict[str, list[AccessPath]] | None = None) -> None:
        self.access_paths = access_paths or {}
        self.moving: set[str] = set()
        self.tensors: dict[str, list[Tensor]] = {}  # as of the last update
        self._roots: dict[str, Any] = {}  # kept, for the update that is closed at exit
        self._last: dict[str, tuple[list[int], list[int]]] = {}
        self._weights: set[int] = set()

    def add(self, layout: Layout) -> None:
        found = {entry.path: entry.access_paths for entry in layout.found}
        new = {path: found[path] for path in layout.weight_copies}
        for owner, prefix in layout.copied_modules:
            steps = tuple(("attribute", part) for part in prefix.split(".") if part)
            new[f"{owner}.{prefix}".strip(".")] = [
                (*access_path, *steps) for access_path in found[owner]
            ]
        self.access_paths = {**new, **self.access_paths}

    def checksums(self, weights: set[int], just_saved: Callable[[], bool]) -> dict[str, str]:
        """One for each access path, since a variable that is rebound leaves its aliases."""
        if not self.access_paths:
            return {}
        scope, checksums, saved = Scope(), {}, just_saved()
        self.tensors = {}
        sums: dict[int, list[int]] = {}
        for path, access_paths in self.access_paths.items():
            for index, (root, *steps) in enumerate(access_paths):
                if (running := scope.root(root)) is not MISSING:
                    self._roots[root] = running
                if root not in self._roots:
                    continue
                value, name = follow(self._roots[root], tuple(steps)), f"{path}#{index}"
                found = self.tensors[name] = _contents(value)
                if id(value) not in sums:
                    sums[id(value)] = tensor_checksums(found)
                checksums[name] = combined(sorted(sums[id(value)]))
                self._judge(name, found, sums[id(value)], weights | self._weights, saved)
        self._weights = weights
        return checksums

    def _judge(
        self, path: str, found: list[Tensor], sums: list[int], weights: set[int], saved: bool
    ) -> None:
        addresses = list(map(address, found))
        before, self._last[path] = self._last.get(path), (addresses, sums)
        if before is None or not found:
            return
        # Buffers are left out, since only the weights' checksums are at hand.
        largest = max(range(len(found)), key=lambda index: found[index].numel())
        blended = sums[largest] not in weights and sums[largest] not in before[1]
        if blended and (addresses == before[0] or not saved):
            self.moving.add(path)


def _contents(value: Any) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    named = isinstance(value, dict) and all(isinstance(name, str) for name in value)
    return tensors([value[name] for name in sorted(value)] if named else value)
