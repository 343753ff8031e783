"""A file of `save_state` as the state dicts that another program's checkpoint would hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainmem.errors import InputError, warn
from trainmem.state.carriers import Key
from trainmem.state.checkpoints.names import match_names
from trainmem.state.checkpoints.state_file import SavedState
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
    """The saved names of each group's parameters. Format 1 leaves them to the caller."""
    if state.header.groups is not None:
        return state.header.groups[owner]
    own = dict(model.named_parameters())
    names = {id(own[name]): theirs for name, theirs in match_names(own, saved).items()}
    if is_optimizer(live):
        groups = [group["params"] for group in live.param_groups]
    else:
        groups = [[parameter for parameter in own.values() if parameter.requires_grad]]
    count = len({k.name for k in state if k[:2] == ("schedule", owner)})
    several = state.header.parts.keys() >= {"optimizer 2"}
    if count != len(groups) or (several and not is_optimizer(live)):
        raise InputError(
            "This file does not say which parameter was in which group; build the optimizer with "
            "its groups as training did, and pass that in place of the class."
        )
    return [[names[id(p)] for p in group if id(p) in names] for group in groups]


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
