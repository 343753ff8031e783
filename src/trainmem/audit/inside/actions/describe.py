"""Describe a suspect in the script's own names."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmem.audit.inside.actions.differences import Differences
from trainmem.launch.suspect import BATCH_IN_HAND, BrokenLink, Form, Suspect
from trainmem.observe.discovery.access_paths import label
from trainmem.observe.discovery.frames import module_of, stack
from trainmem.observe.discovery.links import SAME_OBJECT, SHARED_STATE, linked_path
from trainmem.observe.discovery.live import Live
from trainmem.observe.flow.source import NoSource, body_of, origins_of
from trainmem.observe.frameworks import is_trainer_callback
from trainmem.report.text import counted, first_few
from trainmem.state.carriers import TABLE, WIRING, Key
from trainmem.state.checksums import checksum
from trainmem.state.compare import ABSENT, Difference, difference, summary
from trainmem.state.digests import Digest
from trainmem.state.values import has_data, leaves

_EXAMPLES = 64  # values of one suspect, among which the one to show is chosen
_ELEMENTS = 2**16  # of each
_MOST_PATHS = 3  # in the path of one suspect
_LEAST_ODDS = 1000  # against other rows having the same labels
_SLOT_NAMES = {"exp_avg": "moments", "momentum_buffer": "momentum"}
_LINKS: dict[str, BrokenLink] = {
    SHARED_STATE: "shared state",
    "shared_with": "groups",
    "params": "tensors",
    "requires_grad": "requires_grad",
}


def all_described(differences: Differences) -> list[Suspect]:
    return [described(name, keys, differences) for name, keys in differences.keys.items()]


def described(name: str, keys: list[Key], differences: Differences) -> Suspect:
    """`keys` are those of this suspect that differ."""
    live, snapshot, values = differences.live, differences.snapshot, differences.values
    flushed = {key: _flushed(snapshot.values.get(key), values.get(key)) for key in keys[:_EXAMPLES]}
    key = max(flushed, key=lambda key: (len(flushed[key]), key.slot != "step"))
    right, resumed = differences.pair(key)
    if key.slot == SAME_OBJECT:
        return _stale_reference(name, key, resumed)
    variable = live.variables.get(key.owner)
    at_start = snapshot.at_start.get(key) if variable or key.carrier == "rng" else None
    now = differences.fingerprint.get(key)
    example = _example(key, right, resumed, flushed[key])
    is_plain = variable is not None and key.carrier == "other" and name != BATCH_IN_HAND
    access_path = variable.access_paths[0] if variable else ()
    link = _broken_link(keys, snapshot.values, values) if key.carrier == WIRING else None
    if link == "order":
        path = f"{key.owner}.param_groups"
        what = "the order of its parameters"
    elif name == BATCH_IN_HAND:
        users = [key.owner for key in keys if live.variables[key.owner].users]
        path = first_few(users or [keys[0].owner], _MOST_PATHS)
        what = "the batch in hand"
    else:
        path = _path_of_all(keys, live)
        what = _what(keys, live, {**values, **snapshot.values})
    return Suspect(
        name,
        None if is_plain else name.partition(":")[0],
        path,
        what,
        _path(key) + example.element,
        example.a,
        example.b,
        checksum=checksum(resumed),
        parent=label(access_path[:-1]) if len(access_path) > 2 else "",
        form=_form(right),
        link=link,
        users=variable.users if variable else True,
        constant=at_start is not None and not snapshot.fingerprint[key].moved,
        reset=bool(at_start and now and at_start.checksum == now.checksum),
        absent=resumed is ABSENT,
        parts=_optimizer_parts(keys),
        in_callback=len(access_path) > 2 and is_trainer_callback(live.scope.get(access_path[:-1])),
        in_scheduler=any(entry.path == key.owner for entry in live.layout.of_kind("scheduler")),
        is_variable=variable is not None,
        standing=differences.standing(name),
        same_rows=_same_rows(keys, differences) if name == BATCH_IN_HAND else "",
    )


def _same_rows(differing: list[Key], differences: Differences) -> str:
    """A variable of the batch in hand with a whole number for each row, equal in both runs."""
    live, snapshot = differences.live, differences.snapshot
    for path in sorted(live.layout.batch - {key.owner for key in differing}):
        key = live.variable_key(path)
        labels = differences.values.get(key)
        if not (isinstance(labels, Tensor) and labels.ndim == 1 and key in snapshot.fingerprint):
            continue
        is_whole = labels.dtype in (torch.int32, torch.int64)
        is_telling = is_whole and len(set(labels.tolist())) ** len(labels) >= _LEAST_ODDS
        if is_telling and snapshot.fingerprint[key].moved:
            return path
    return ""


def _optimizer_parts(keys: list[Key]) -> list[str]:
    if not TABLE[keys[0].carrier].in_optimizer:
        return []
    return list(dict.fromkeys(map(optimizer_part, keys)))


def optimizer_part(key: Key) -> str:
    """An attribute of the optimizer itself, or else "" for its state and its groups."""
    return "" if key.name else key.slot


def arrays_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor | Digest)]


def _flushed(right: Any, resumed: Any) -> Any:
    """The flat indices at which a value has become 0. That is what does the harm in a cast."""
    if not (type(right) is type(resumed) is Tensor and right.shape == resumed.shape):
        return ()
    if right.layout is not torch.strided or not (right.is_floating_point() and right.ndim):
        return ()
    if not (has_data(right) and has_data(resumed)):
        return ()
    before, after = (side.reshape(-1)[:_ELEMENTS].cpu() for side in (right, resumed))
    return ((after == 0) & (before != 0)).nonzero()[:, 0]


def _example(key: Key, right: Any, resumed: Any, flushed: Any) -> Difference:
    if len(flushed):
        values = right.cpu().flatten()[flushed]
        at = int(values.abs().argmax())
        index = [int(i) for i in np.unravel_index(int(flushed[at]), right.shape)]
        return Difference("value", summary(values[at]), "0", str(index))
    if key.carrier == "rng":
        return Difference("value", f"state {checksum(right)[:8]}", f"state {checksum(resumed)[:8]}")
    return difference(right, resumed) or Difference("value", "", "")


def _stale_reference(name: str, key: Key, stale: list[str]) -> Suspect:
    what = f"another object than the other {key.owner}"
    right = f"one {linked_path(key.owner)}"
    path = first_few(stale, _MOST_PATHS)
    return Suspect(
        name, WIRING, path, what, "", right, "two of them", link="another object", standing="lost"
    )


def _broken_link(
    keys: list[Key], right: Mapping[Key, Any], resumed: Mapping[Key, Any]
) -> BrokenLink:
    if all(key.slot == "params" for key in keys):
        held = [
            sorted(name for key in keys for name in side.get(key, ())) for side in (right, resumed)
        ]
        if held[0] == held[1]:
            return "order"
    slots = {key.slot for key in keys}
    return next((link for slot, link in _LINKS.items() if slot in slots), "tie")


def _is_slot(key: Key) -> bool:
    return key.carrier == "optimizer" and bool(key.name) and not key.name.startswith("param_groups")


def _path(key: Key) -> str:
    return f"{key.owner}.state[{key.name}].{key.slot}" if _is_slot(key) else key.path


def _path_of_all(keys: list[Key], live: Live) -> str:
    variables = dict.fromkeys(live.layout.loose.get(key.path) for key in keys)
    if None not in variables:
        return first_few(variables, _MOST_PATHS)
    owner = keys[0].owner
    if len(keys) == 1:
        return _path(keys[0])
    if all(map(_is_slot, keys)):
        return f"{owner}.state"
    shared = os.path.commonprefix([key.name.split(".") for key in keys])  # noqa: RUF071
    slots = {key.slot for key in keys}
    return Key("", owner, ".".join(shared), slots.pop() if len(slots) == 1 else "").path


def _what(keys: list[Key], live: Live, values: Mapping[Key, Any]) -> str:
    carrier, owner = keys[0][:2]
    count = sum(len(arrays_in(values.get(key))) for key in keys)
    size = f", {counted(count, 'tensor')}" if count else ""
    if owner in live.variables:
        return f"a copy of the weights{size}" if carrier == "average" else "a variable"
    if carrier == "rng":
        return "a random generator"
    kind = type(live.objects[owner]).__name__
    fields = list(dict.fromkeys(key.slot or key.name.rpartition(".")[2] for key in keys))
    if SHARED_STATE in fields:
        return f"the tensors of {kind}'s state, which are also another optimizer's"
    if "shared_with" in fields:
        return f"the groups that {kind} shares with the optimizer inside it"
    if carrier == WIRING:
        return f"the tensors that {kind} holds" if "params" in fields else " and ".join(fields)
    if "training" in fields and carrier == "other":
        return f"{kind}'s train or eval mode"
    if carrier == "gradients":
        return f"{kind}'s gradients{size}"
    if carrier in ("weights", "average"):
        return f"{kind}'s weights{size}"
    if known := [text for slot, text in _SLOT_NAMES.items() if slot in fields]:
        moments = counted(sum(key.slot != "step" for key in keys), "tensor")
        steps = ", and its step counts" if "step" in fields else ""
        return f"{kind}'s {known[0]}, {moments}{steps}"
    return f"{kind}'s {first_few(fields, 4)}{size}"


def _form(value: Any) -> Form:
    if isinstance(value, int | np.integer):
        return "count"
    if isinstance(value, Tensor | np.ndarray | Digest):
        return "array" if value.shape else "number"
    if isinstance(value, float | np.floating):
        return "number"
    return "text" if isinstance(value, str | bytes) else "collection"


def source_of_batch(live: Live) -> str:
    """What the script gets its batch from, as it writes it: the batch itself is only an effect."""
    names = {live.variables[path].access_paths[0][-1][1] for path in live.layout.batch}
    sources: list[str] = []
    for frame in stack():
        if live.scope.is_users(module_of(frame)):
            with suppress(NoSource):
                sources += origins_of(names, body_of(frame.f_code), frame.f_lineno)
    return sources[-1] if sources else first_few(sorted(live.layout.batch), _MOST_PATHS)
