"""A file of `save_state` as the state dicts that another program's checkpoint would hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainmem.errors import InputError, warn
from trainmem.state.carriers import Key
from trainmem.state.checkpoints.names import match_names
from trainmem.state.checkpoints.state_file import SavedState
from trainmem.state.old_formats import saved_groups
from trainmem.state.optimizers import is_optimizer

_ASK = "build the Learner as at the save, and call trainmem.restore_state"


def as_state_dicts(
    path: Path, state: SavedState, model: nn.Module, given: list[Any]
) -> dict[str, Any]:
    """`given` are the optimizers, or their classes, that the caller passed."""
    if state.header.sharded:
        raise InputError(f"{path} holds one rank's shard of the state; {_ASK} on every rank.")
    if state.get(Key("gradients", "accumulation", "pending")):
        warn(f"{path} was saved in mid-accumulation, and its gradients are left out; {_ASK}.")
    weights = {}
    owners: dict[tuple[str, str], dict[str, Any]] = {}
    for key, value in state.items():
        owners.setdefault((key.carrier, key.owner), {})[key.name] = value
        if key.owner == "model" and key.carrier in ("weights", "buffers") and value is not None:
            weights[key.name] = value
        elif (key.owner, key.slot) == ("model", "extra_state"):
            weights[f"{key.name}._extra_state".lstrip(".")] = value
    optimizers = list(dict.fromkeys(k.owner for k in state if k.name.startswith("param_groups[")))
    attributes = (  # but for torch's own private flags
        key
        for key, value in state.items()
        if key.carrier == "optimizer" and not key.name
        if not (key.slot.startswith("_") and isinstance(value, bool | None))
    )
    if any("." in owner for owner in optimizers) or any(attributes):
        raise InputError(f"The optimizer in {path} has state outside its slots; {_ASK}.")
    if ("weights", "parameters") in owners:
        raise InputError(f"The optimizer in {path} trains tensors outside the model; {_ASK}.")
    live = [*given, *[None] * len(optimizers)]
    return {
        "model": weights,
        "optimizers": [
            _optimizer(state, owner, _members(state, owner, model, one, list(weights)))
            for owner, one in zip(optimizers, live, strict=False)
        ],
        "others": [
            entries
            for (carrier, owner), entries in owners.items()
            if carrier in ("schedule", "scaler") and owner not in optimizers
        ],
    }


def _members(
    state: SavedState, owner: str, model: nn.Module, live: Any, saved: list[str]
) -> list[list[str]]:
    """The saved names of each group's parameters."""
    parameters = dict(model.named_parameters())
    matched = match_names(parameters, saved)
    names = {id(parameters[name]): saved_name for name, saved_name in matched.items()}
    trained = [
        matched[name] for name in parameters if name in matched and parameters[name].requires_grad
    ]
    live_groups = None
    if is_optimizer(live):
        live_groups = [
            [names[id(p)] for p in group["params"] if id(p) in names] for group in live.param_groups
        ]
    return saved_groups(state, state.header, owner, live_groups, trained)


def _optimizer(state: Mapping[Key, Any], owner: str, members: list[list[str]]) -> dict[str, Any]:
    entries: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        if key.owner == owner and key.carrier in ("optimizer", "schedule"):
            entries.setdefault(key.name, {})[key.slot] = value
    groups = [
        {**entries.pop(f"param_groups[{index}]"), "params": names}
        for index, names in enumerate(members)
    ]
    return {"state": entries, "param_groups": groups}
