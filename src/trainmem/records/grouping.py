"""Group a run's state under the names that a record logs a checksum for: "carrier:owner"."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from trainmem.checkpoints.names import plain_name
from trainmem.records.ranks import distributing, is_bookkeeping
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import combined
from trainmem.state.inventory import Inventory, numbered
from trainmem.state.optimizers import held_parameters
from trainmem.state.values import local

# Reading memory is most of the cost. What a sample of these misses shows in the next weights.
_SAMPLED, _SAMPLE = ("optimizer", "gradients"), 4096  # elements of each tensor
_plain_name = lru_cache(maxsize=None)(plain_name)


def grouped_state(inventory: Inventory) -> dict[str, Any]:
    """A name that format 1 has keeps its values and their order, so that the two compare."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    wrappers = distributing(inventory.optimizers)
    attributes: dict[str, list[Any]] = defaultdict(list)
    for adapter in inventory.all_adapters:
        for key, value in adapter.read().items():
            name = f"{key.carrier}:{key.owner}"
            if key.slot == "attributes":
                attributes[name] += value.items()
            elif key.slot == "initial_lr":
                groups[f"{name}.initial_lr"][key.name] = value
            elif not is_bookkeeping(key, wrappers):
                _add(groups[name], key, _sample(value) if key.carrier in _SAMPLED else value)
    found: dict[str, Any] = dict(groups)
    for name, pairs in attributes.items():
        found[f"{name}.attributes"], found[f"{name}.settings"] = _split(pairs)
    names = inventory.parameter_names
    for owner, each in numbered("optimizer", inventory.optimizers):
        held = [names.get(id(parameter)) for parameter in held_parameters(each)]
        found[f"{WIRING}:{owner}"] = held
        if owner not in wrappers:
            found.setdefault(f"optimizer:{owner}", {})  # present even while it has no state
    return found


def _add(group: dict[str, Any], key: Key, value: Any) -> None:
    label = f"{_plain_name(key.name)}:{key.slot}"
    group[label if label not in group else f"{key.name}:{key.slot}:{len(group)}"] = value


def _split(attributes: list[tuple[str, Any]]) -> tuple[list[Any], str]:
    """A module's tensors, counters and mode; and the rest, which may be timers and paths."""
    counters, held, rest = [], [], []
    for pair in attributes:
        if type(pair[1]) is int or pair[0] == "training":
            counters.append(pair)
        elif _has_tensor(pair[1]):
            held.append(pair)
        else:
            rest.append(pair)
    return [combined(counters), held], combined(rest)


def _has_tensor(value: Any) -> bool:
    return any(map(_has_tensor, value)) if type(value) is tuple else isinstance(value, Tensor)


def _sample(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.layout is torch.strided):
        return value
    value = local(value)
    if value.numel() < 2 * _SAMPLE:
        return value
    return value.reshape(-1)[:: (value.numel() // _SAMPLE) | 1]
