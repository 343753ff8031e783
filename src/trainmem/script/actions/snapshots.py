"""Compares this process with a snapshot of the reference, suspect by suspect, and repairs it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.script.discovery.layout import Layout
from trainmem.script.discovery.live import Live
from trainmem.script.discovery.uses import names_in_use
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import checksum
from trainmem.state.compare import difference, identical
from trainmem.state.values import tensors

BATCH = "data:batch"
_SLOT_NAMES = {"exp_avg": "moments", "momentum_buffer": "momentum"}


@dataclass
class Snapshot:
    layout: Layout
    values: dict[Key, Any]
    at_start: dict[str, str]  # checksums of variables and generators at the first update


def store(folder: str, name: str, value: Any) -> Path:
    """Keep a value for a later run's watcher to `load`."""
    path = Path(folder, name)
    with path.open("wb") as file:
        torch.save(value, file)
    return path


def load(folder: str | None, name: str) -> Any:
    """Read what an earlier run's watcher wrote. No file of the script's is ever read this way."""
    path = Path(folder or "", name)
    return torch.load(path, weights_only=False) if folder and path.exists() else None


def starting_checksums(live: Live) -> dict[str, str]:
    return {
        key.owner: checksum(value)
        for key, value in live.read().items()
        if key.carrier == "rng" or key.owner in live.variables
    }


def suspect_of(key: Key, layout: Layout) -> str:
    """The unit of repair: one carrier of one object, one variable, or the batch in hand."""
    return BATCH if key.owner in layout.batch else f"{key.carrier}:{key.owner}"


def differing(
    live: Live, values: Mapping[Key, Any], ours: Mapping[Key, Any]
) -> dict[str, list[Key]]:
    found = defaultdict(list)
    present = {owner: live.has(owner) for owner in {key.owner for key in values}}
    present.update(dict.fromkeys(live.of_kind("optimizer"), True))
    for key in {**values, **ours}:
        if not present.get(key.owner):
            continue
        if key.owner in live.variables:
            differs = key in values and live.variable_differs(key.owner, values[key])
        else:
            differs = key not in values or key not in ours or not identical(values[key], ours[key])
        if differs:
            found[suspect_of(key, live.layout)].append(key)
    return found


def compare(live: Live, snapshot: Snapshot) -> list[dict[str, Any]]:
    ours = live.read()
    found = differing(live, snapshot.values, ours)
    in_use = names_in_use(live.scope)
    used = {
        path
        for path, variable in live.variables.items()
        if any(str(route[-1][1]) in in_use for route in variable.routes)
    }
    return [
        {**_described(name, keys, live, snapshot, ours), "used": keys[0].owner in used}
        for name, keys in found.items()
    ]


def repair(live: Live, snapshot: Snapshot, suspects: Iterable[str]) -> list[dict[str, Any]]:
    """Put the suspects back, and describe those that differed. Wiring goes first."""
    changed = []
    for wiring in (True, False):
        ours = live.read()
        for name, keys in differing(live, snapshot.values, ours).items():
            if name in suspects and (keys[0].carrier == WIRING) == wiring:
                changed.append(_described(name, keys, live, snapshot, ours))
                try:
                    live.write(keys, snapshot.values)
                except (RuntimeError, LookupError, AttributeError, TypeError, ValueError):
                    continue  # it does not fit here, and the runs will go on differing
    return changed


def _described(
    name: str, keys: list[Key], live: Live, snapshot: Snapshot, ours: Mapping[Key, Any]
) -> dict[str, Any]:
    key = next((key for key in keys if key.slot != "step"), keys[0])
    theirs, mine = snapshot.values.get(key), ours.get(key)
    variable = live.variables.get(key.owner)
    if variable:
        aliases = map(live.without_parameters, live.aliases(key.owner))
        mine = next((alias for alias in aliases if not identical(alias, theirs)), None)
    if key.carrier == "rng":
        where, texts = "", [f"state {checksum(value)[:8]}" for value in (theirs, mine)]
    else:
        found = difference(theirs, mine)
        where, texts = (found.element, [found.a, found.b]) if found else ("", ["", ""])
    start = snapshot.at_start.get(key.owner)
    plain = variable is not None and key.carrier == "other" and name != BATCH
    return {
        "name": name,
        "carrier": None if plain else name.partition(":")[0],
        "path": ", ".join(k.owner for k in keys) if name == BATCH else _common_path(keys),
        "what": "the batch in hand" if name == BATCH else _what(keys, live, snapshot.values, ours),
        "example": _path(key) + where,
        "reference": texts[0] if key in snapshot.values else "absent",
        "resumed": texts[1] if key in ours else "absent",
        "own": variable.own if variable else True,
        "constant": start is not None and start == checksum(theirs),
        "reset": start is not None and start == checksum(mine),
        "form": _form(theirs),
    }


def _path(key: Key) -> str:
    if key.carrier == "optimizer" and key.name:
        return f"{key.owner}.state[{key.name}].{key.slot}"
    return key.path


def _common_path(keys: list[Key]) -> str:
    owner = keys[0].owner
    if len(keys) == 1:
        return _path(keys[0])
    if keys[0].carrier == "optimizer" and all(key.name for key in keys):
        return f"{owner}.state"
    shared = os.path.commonprefix([key.name.split(".") for key in keys])  # noqa: RUF071
    slots = {key.slot for key in keys}
    return Key("", owner, ".".join(shared), slots.pop() if len(slots) == 1 else "").path


def _what(keys: list[Key], live: Live, theirs: Mapping[Key, Any], ours: Mapping[Key, Any]) -> str:
    carrier, owner = keys[0][:2]
    count = sum(len(tensors(theirs.get(key, ours.get(key)))) for key in keys)
    counted = f", {count} tensor{'s' * (count > 1)}" if count else ""
    if owner in live.variables:
        shadow = carrier == "average"
        return f"a shadow of the weights{counted}" if shadow else "a plain value"
    if carrier == "rng":
        return "a random generator"
    kind = type(live.objects[owner]).__name__
    fields = list(dict.fromkeys(key.slot or key.name.rpartition(".")[2] for key in keys))
    if carrier == WIRING:
        return f"the tensors that {kind} holds" if "params" in fields else " and ".join(fields)
    if "training" in fields:
        return f"{kind}'s train or eval mode"
    if carrier in ("weights", "gradients", "average"):
        return f"{kind}'s {'gradients' if carrier == 'gradients' else 'weights'}{counted}"
    known = [text for slot, text in _SLOT_NAMES.items() if slot in fields]
    if known:
        moments = sum(key.slot != "step" for key in keys)
        steps = ", and its step counts" if "step" in fields else ""
        return f"{kind}'s {known[0]}, {moments} tensor{'s' * (moments > 1)}{steps}"
    return f"{kind}'s {', '.join(fields[:4])}{' and more' * (len(fields) > 4)}{counted}"


def _form(value: Any) -> str:
    if isinstance(value, int | np.integer):
        return "count"
    if isinstance(value, Tensor | np.ndarray):
        return "array" if value.ndim else "number"
    if isinstance(value, float | np.floating):
        return "number"
    return "text" if isinstance(value, str | bytes) else "collection"
