"""Objects that a script reaches in several ways, such as the model that a loss also holds.

A resume that builds a new one may leave the old one behind in some of those places.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from trainmem.observe.discovery.access_paths import AccessPath, Scope, label
from trainmem.observe.discovery.walk import LayoutEntry
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import checksum
from trainmem.state.in_place import address
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import copied, tensors

SAME_OBJECT = "same object"
SHARED_STATE = "shares_tensors_with"
_OWNER = "references to "  # what a link's owner starts with, and no access path does


@dataclass
class Link:
    path: str
    type_name: str
    access_paths: list[AccessPath]
    weights: str  # a checksum, which tells the loaded one of two modules from the other

    @property
    def owner(self) -> str:
        return _OWNER + self.path


def is_link(owner: str) -> bool:
    return owner.startswith(_OWNER)


def linked_path(owner: str) -> str:
    return owner.removeprefix(_OWNER)


def find_links(entries: list[LayoutEntry], live: Mapping[str, Any]) -> list[Link]:
    linkable = [entry for entry in entries if entry.kind in ("module", "optimizer", "generator")]
    access_paths = {id(live[entry.path]): list(entry.access_paths) for entry in linkable}
    for entry in entries:
        for steps, inner in _held(entry.kind, live[entry.path]):
            if id(inner) in access_paths:
                access_paths[id(inner)].append((*entry.access_paths[0], *steps))
    return [
        Link(entry.path, entry.type_name, ways, _weights(live[entry.path]))
        for entry in linkable
        if len(ways := access_paths[id(live[entry.path])]) > 1
    ]


def _held(kind: str, value: Any) -> list[tuple[AccessPath, Any]]:
    """What the walk does not enter."""
    inner = list(value.named_modules(remove_duplicate=False))[1:] if kind == "module" else []
    return [(tuple(("attribute", part) for part in n.split(".")), child) for n, child in inner]


def _weights(value: Any) -> str:
    return checksum(list(value.parameters())) if isinstance(value, nn.Module) else ""


class LinkAdapter:
    """Its value lists the places that hold another object than the rest."""

    def __init__(self, link: Link, scope: Scope, optimizers: list[Any]) -> None:
        self._link = link
        self._scope = scope
        self._optimizers = optimizers

    def _stale(self) -> tuple[Any, list[tuple[AccessPath, Any]]]:
        """The object that all should hold, and the places that hold another."""
        link = self._link
        reached = [(path, self._scope.get(path)) for path in link.access_paths]
        reached = [(path, held) for path, held in reached if type(held).__name__ == link.type_name]
        objects = [held for _, held in reached]
        if len(set(map(id, objects))) < 2:
            return None, []
        right = next((held for held in objects if _weights(held) == link.weights), objects[0])
        return right, [(path, held) for path, held in reached if held is not right]

    def read(self) -> dict[Key, Any]:
        stale = sorted({label(access_path) for access_path, _ in self._stale()[1]})
        return {Key(WIRING, self._link.owner, slot=SAME_OBJECT): stale}

    def write(self, values: Mapping[Key, Any]) -> None:
        right, stale = self._stale()
        for access_path, old in stale:
            self._scope.set(access_path, right)
            if isinstance(old, nn.Module):
                new = dict(zip(map(id, old.parameters()), right.parameters(), strict=False))
                for optimizer in self._optimizers:
                    _point_at(optimizer, new)


def _point_at(optimizer: Any, new: Mapping[int, Any]) -> None:
    state = getattr(optimizer, "state", {})
    for old in held_parameters(optimizer):
        if id(old) in new and old in state:
            state[new[id(old)]] = state.pop(old)
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(id(old), old) for old in group["params"]]


class SharedState:
    """Its value names the other optimizers whose state lies in the very tensors of this one's."""

    def __init__(self, owner: str, optimizers: Mapping[str, Any]) -> None:
        self._key = Key(WIRING, owner, "state", SHARED_STATE)
        self._optimizers = optimizers

    def _tensors(self, path: str) -> list[Tensor]:
        return tensors(list(getattr(self._optimizers[path], "state", {}).values()))

    def read(self) -> dict[Key, Any]:
        owner = self._key.owner
        held = set(map(id, held_parameters(self._optimizers[owner])))
        # ZeRO-3's optimizers hold no parameter between their steps.
        earlier = takewhile(lambda path: held and path != owner, self._optimizers)
        # A wrapper shares both the parameters and the state of the optimizer inside it.
        others = [
            p for p in earlier if held.isdisjoint(map(id, held_parameters(self._optimizers[p])))
        ]
        addresses = set(map(address, self._tensors(owner))) - {0} if others else set()
        sharing = [p for p in others if not addresses.isdisjoint(map(address, self._tensors(p)))]
        return {self._key: sharing} if sharing else {}

    def write(self, values: Mapping[Key, Any]) -> None:
        if self._key not in values:
            for slots in self._optimizers[self._key.owner].state.values():
                slots.update(copied(slots))


class LooseParameters:
    """Parameters that no module has. Is each variable still the one that the optimizer holds?"""

    def __init__(
        self, optimizer: Any, owner: str, access_paths: Mapping[int, AccessPath], scope: Scope
    ) -> None:
        self._optimizer = optimizer
        self._key = Key(WIRING, owner, slot="params")
        self._access_paths = access_paths  # by the parameter's place in the optimizer
        self._scope = scope

    def _replaced(self) -> list[tuple[AccessPath, Any, Any]]:
        held = held_parameters(self._optimizer)
        paths = ((at, path) for at, path in self._access_paths.items() if at < len(held))
        pairs = ((path, held[at], self._scope.get(path)) for at, path in paths)
        return [
            (path, old, new)
            for path, old, new in pairs
            if isinstance(new, Tensor) and new is not old
        ]

    def read(self) -> dict[Key, Any]:
        names = [f"not {label(path)}" for path, _, _ in self._replaced()]
        return {self._key: names} if names else {}

    def write(self, values: Mapping[Key, Any]) -> None:
        if self._key not in values:
            _point_at(self._optimizer, {id(old): new for _, old, new in self._replaced()})
