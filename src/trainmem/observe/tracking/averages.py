"""Follow the averages of the weights, such as an EMA, from update to update."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import MISSING, AccessPath, Scope, follow
from trainmem.observe.discovery.layout import Layout
from trainmem.state.checksums import combined, tensor_checksums
from trainmem.state.divergence import Checksums, average_name
from trainmem.state.in_place import address
from trainmem.state.values import tensors


class Averages:
    """Follows the copies of the weights, and notices which of them move like an average.

    A kept copy of the best weights, or a checkpoint's dict, is one that does not.
    """

    def __init__(self, access_paths: dict[str, list[AccessPath]] | None = None) -> None:
        self.access_paths = access_paths or {}
        self.moving: set[str] = set()  # the names of their checksums
        self.tensors: dict[str, list[Tensor]] = {}  # by name, as of the last update
        self._roots: dict[str, Any] = {}  # kept, for the update that is closed at exit
        self._last: dict[str, tuple[list[int], list[int]]] = {}  # addresses and checksums
        self._weights: set[int] = set()  # their checksums at the last update

    def add(self, layout: Layout) -> None:
        known = {entry.path: entry.access_paths for entry in layout.entries}
        new = {path: known[path] for path in layout.weight_copies}
        for owner, prefix in layout.copied_modules:
            steps = tuple(("attribute", part) for part in prefix.split(".") if part)
            new[f"{owner}.{prefix}".strip(".")] = [(*start, *steps) for start in known[owner]]
        self.access_paths = {**new, **self.access_paths}

    def checksums(self, weights: set[int], just_saved: bool) -> Checksums:
        """One for each access path, since a variable that is rebound leaves its aliases."""
        checksums = {}
        self.tensors = {}
        by_object: dict[int, list[int]] = {}
        for name, value in self._values():
            self.tensors[name] = _contents(value)
            if id(value) not in by_object:
                by_object[id(value)] = tensor_checksums(self.tensors[name])
            checksums[name] = combined(sorted(by_object[id(value)]))
            self._see(name, by_object[id(value)], weights | self._weights, just_saved)
        self._weights = weights
        return checksums

    def _values(self) -> Iterator[tuple[str, Any]]:
        if not self.access_paths:
            return
        scope = Scope()
        for path, access_paths in self.access_paths.items():
            for index, (root, *steps) in enumerate(access_paths):
                if (running := scope.root(root)) is not MISSING:
                    self._roots[root] = running
                if root in self._roots:
                    yield average_name(path, index), follow(self._roots[root], tuple(steps))

    def _see(self, name: str, sums: list[int], weights: set[int], just_saved: bool) -> None:
        """An average takes on values that neither it nor the weights have had."""
        contents = self.tensors[name]
        addresses = list(map(address, contents))
        before = self._last.get(name)
        self._last[name] = (addresses, sums)
        if before is None or not contents:
            return
        # Buffers are left out, since only the weights' checksums are at hand.
        largest = max(range(len(contents)), key=lambda index: contents[index].numel())
        blended = sums[largest] not in weights and sums[largest] not in before[1]
        # A save may build a new dict, with the weights cast to another dtype.
        if blended and (addresses == before[0] or not just_saved):
            self.moving.add(name)


def _contents(value: Any) -> list[Tensor]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    named = isinstance(value, dict) and all(isinstance(name, str) for name in value)
    return tensors([value[name] for name in sorted(value)] if named else value)
