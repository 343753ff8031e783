"""Objects that the reference reaches in several ways, such as the model that a loss also holds.

A resume that builds a new one may leave the old one behind in some of those places.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainmem.observe.discovery.access_paths import AccessPath, Scope, attributes, label
from trainmem.observe.discovery.walk import Found
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import checksum
from trainmem.state.optimizers import held_parameters

SAME_OBJECT = "same object"


@dataclass
class Link:
    path: str
    type_name: str
    access_paths: list[AccessPath]
    weights: str  # a checksum, which tells the loaded one of two modules from the other

    @property
    def owner(self) -> str:
        return f"references to {self.path}"


def find_links(found: list[Found], live: Mapping[str, Any]) -> list[Link]:
    entries = [each for each in found if each.kind in ("module", "optimizer", "generator")]
    access_paths = {id(live[each.path]): list(each.access_paths) for each in entries}
    for each in found:
        for steps, inner in _held(each.kind, live[each.path]):
            if id(inner) in access_paths:
                access_paths[id(inner)].append((*each.access_paths[0], *steps))
    return [
        Link(each.path, each.type_name, known, _weights(live[each.path]))
        for each in entries
        if len(known := access_paths[id(live[each.path])]) > 1
    ]


def _held(kind: str, value: Any) -> list[tuple[AccessPath, Any]]:
    """What the walk does not enter."""
    if kind == "scheduler":
        return [((("attribute", "optimizer"),), attributes(value).get("optimizer"))]
    inner = list(value.named_modules(remove_duplicate=False))[1:] if kind == "module" else []
    return [(tuple(("attribute", part) for part in n.split(".")), child) for n, child in inner]


def _weights(value: Any) -> str:
    return checksum(list(value.parameters())) if isinstance(value, nn.Module) else ""


class LinkAdapter:
    """Its value lists the places that hold another object than the rest."""

    def __init__(self, link: Link, scope: Scope, optimizers: list[Any]) -> None:
        self._link, self._scope, self._optimizers = link, scope, optimizers

    def _stale(self) -> tuple[Any, list[tuple[AccessPath, Any]]]:
        reached = (
            (access_path, self._scope.get(access_path)) for access_path in self._link.access_paths
        )
        found = [each for each in reached if type(each[1]).__name__ == self._link.type_name]
        if len({id(value) for _, value in found}) < 2:
            return None, []
        right = next((v for _, v in found if _weights(v) == self._link.weights), found[0][1])
        return right, [each for each in found if each[1] is not right]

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
