"""Describe a suspect in the script's own names."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.access_paths import label
from trainmem.observe.discovery.links import SAME_OBJECT
from trainmem.observe.discovery.live import Live
from trainmem.script.actions.snapshots import Snapshot
from trainmem.script.protocol import Suspect
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import checksum
from trainmem.state.compare import ABSENT, difference, identical
from trainmem.state.values import tensors

BATCH = "data:batch"
_SLOT_NAMES = {"exp_avg": "moments", "momentum_buffer": "momentum"}


def resumed_value(key: Key, live: Live, theirs: Any, ours: Mapping[Key, Any]) -> Any:
    """Of the values that a variable's access paths lead to, one that differs."""
    if key.owner not in live.variables:
        return ours.get(key, ABSENT)
    aliases = map(live.without_parameters, live.aliases(key.owner))
    return next((alias for alias in aliases if not identical(alias, theirs)), ABSENT)


def described(
    name: str, keys: list[Key], live: Live, snapshot: Snapshot, ours: Mapping[Key, Any]
) -> Suspect:
    key = next((key for key in keys if key.slot != "step"), keys[0])
    theirs = snapshot.values.get(key, ABSENT)
    mine = resumed_value(key, live, theirs, ours)
    if key.slot == SAME_OBJECT:
        return _broken_link(name, key, mine)
    variable, start = live.variables.get(key.owner), snapshot.at_start.get(key.owner)
    found = difference(theirs, mine)
    element, a, b = (found.element, found.a, found.b) if found else ("", "", "")
    if key.carrier == "rng":
        element, a, b = "", *(f"state {checksum(value)[:8]}" for value in (theirs, mine))
    plain = variable is not None and key.carrier == "other" and name != BATCH
    loose = dict.fromkeys(live.layout.loose.get(each.path) for each in keys)
    path = _common_path(keys) if None in loose else ", ".join(map(str, list(loose)[:3]))
    return Suspect(
        name,
        None if plain else name.partition(":")[0],
        ", ".join(each.owner for each in keys) if name == BATCH else path,
        "the batch in hand" if name == BATCH else _what(keys, live, snapshot.values, ours),
        _path(key) + element,
        a,
        b,
        checksum=checksum(mine),
        parent=label(variable.access_paths[0][:-1])
        if variable and len(variable.access_paths[0]) > 2
        else "",
        form=_form(theirs),
        own=variable.own if variable else True,
        constant=start is not None and start == checksum(theirs),
        reset=start is not None and start == checksum(mine),
    )


def _broken_link(name: str, key: Key, stale: list[str]) -> Suspect:
    right = key.owner.removeprefix("references to ")
    what = f"another object than the other {key.owner}"
    return Suspect(name, WIRING, ", ".join(stale), what, "", f"one {right}", "two of them")


def _is_slot(key: Key) -> bool:
    return key.carrier == "optimizer" and bool(key.name) and not key.name.startswith("param_groups")


def _path(key: Key) -> str:
    if _is_slot(key):
        return f"{key.owner}.state[{key.name}].{key.slot}"
    return key.path


def _common_path(keys: list[Key]) -> str:
    owner = keys[0].owner
    if len(keys) == 1:
        return _path(keys[0])
    if all(map(_is_slot, keys)):
        return f"{owner}.state"
    shared = os.path.commonprefix([key.name.split(".") for key in keys])  # noqa: RUF071
    slots = {key.slot for key in keys}
    return Key("", owner, ".".join(shared), slots.pop() if len(slots) == 1 else "").path


def _what(keys: list[Key], live: Live, theirs: Mapping[Key, Any], ours: Mapping[Key, Any]) -> str:
    carrier, owner = keys[0][:2]
    count = sum(len(tensors(theirs.get(key, ours.get(key)))) for key in keys)
    counted = f", {count} tensor{'s' * (count > 1)}" if count else ""
    if owner in live.variables:
        copy = carrier == "average"
        return f"a copy of the weights{counted}" if copy else "a variable"
    if carrier == "rng":
        return "a random generator"
    kind = type(live.objects[owner]).__name__
    fields = list(dict.fromkeys(key.slot or key.name.rpartition(".")[2] for key in keys))
    if "shared_with" in fields:
        return f"the groups that {kind} shares with the optimizer inside it"
    if carrier == WIRING:
        return f"the tensors that {kind} holds" if "params" in fields else " and ".join(fields)
    if "training" in fields and carrier == "other":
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
