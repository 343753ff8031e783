"""Parameters that an optimizer holds only while it steps them, as under ZeRO-3.

Between steps its groups are empty. Its state is still keyed by them, and some list has them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from trainmem.observe.discovery.access_paths import AccessPath, attributes
from trainmem.observe.discovery.walk import LayoutEntry
from trainmem.state.optimizers import held_parameters

_DEEPEST = 3  # containers inside an attribute of an optimizer


def find_released(
    entries: list[LayoutEntry], live: Mapping[str, Any]
) -> dict[str, list[AccessPath]]:
    """By optimizer: how the script reaches each of them."""
    wanted = {}
    for entry in entries:
        state = getattr(live[entry.path], "state", None) if entry.kind == "optimizer" else None
        if isinstance(state, dict):
            held = set(map(id, held_parameters(live[entry.path])))
            keys = [key for key in state if isinstance(key, Tensor) and state[key]]
            wanted[entry.path] = [id(key) for key in keys if id(key) not in held]
    if not any(wanted.values()):
        return {}
    paths: dict[int, AccessPath] = {}
    for entry in entries:
        for steps, tensor in _tensors_of(entry, live[entry.path]):
            paths.setdefault(id(tensor), (*entry.access_paths[0], *steps))
    return {path: [paths[at] for at in ids if at in paths] for path, ids in wanted.items()}


def _tensors_of(entry: LayoutEntry, value: Any) -> Iterator[tuple[AccessPath, Tensor]]:
    if entry.kind == "variable":
        yield from _inside(value, (), _DEEPEST)
    elif entry.kind == "optimizer":
        for name, part in attributes(value).items():
            yield from _inside(part, (("attribute", name),), _DEEPEST)


def _inside(value: Any, steps: AccessPath, depth: int) -> Iterator[tuple[AccessPath, Tensor]]:
    if isinstance(value, Tensor):
        yield steps, value
    elif depth and type(value) in (list, tuple, dict):
        for key, item in list(value.items() if type(value) is dict else enumerate(value)):
            if type(key) in (int, str):
                yield from _inside(item, (*steps, ("item", key)), depth - 1)
