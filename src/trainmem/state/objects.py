"""The state of anything else: schedulers, scalers, averages, loaders, a user's own objects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainmem.state.carriers import Key
from trainmem.state.modules import ModuleHolder
from trainmem.state.snapshot import Holder
from trainmem.state.values import copied, is_data, overwritten


def holder_for(live: Any, carrier: str, owner: str) -> Holder:
    if isinstance(live, nn.Module):
        return ModuleHolder(live, owner, carrier=carrier)
    if isinstance(live, torch.amp.GradScaler):
        return ScalerHolder(live, carrier, owner)
    if hasattr(live, "state_dict") and hasattr(live, "load_state_dict"):
        return StateDictHolder(live, carrier, owner)
    return AttributeHolder(live, carrier, owner)


class _ObjectHolder:
    def __init__(self, live: Any, carrier: str, owner: str) -> None:
        self.live, self.carrier, self.owner = live, carrier, owner

    def _keyed(self, entries: Mapping[str, Any]) -> dict[Key, Any]:
        return {Key(self.carrier, self.owner, name): value for name, value in entries.items()}

    def _entries(self, values: Mapping[Key, Any]) -> dict[str, Any]:
        return {key.name: values[key] for key in values if key[:2] == (self.carrier, self.owner)}


class StateDictHolder(_ObjectHolder):
    def read(self) -> dict[Key, Any]:
        state = self.live.state_dict()
        named = isinstance(state, Mapping) and all(isinstance(k, str) and k for k in state)
        return self._keyed(state if named else {"": state})

    def write(self, values: Mapping[Key, Any]) -> None:
        entries = copied(self._entries(values))
        self.live.load_state_dict(entries.get("", entries))


class ScalerHolder(StateDictHolder):
    def write(self, values: Mapping[Key, Any]) -> None:
        super().write(values)
        # A step that was interrupted after `unscale_` would make the next one raise.
        getattr(self.live, "_per_optimizer_states", {}).clear()


class AttributeHolder(_ObjectHolder):
    """For an object without `state_dict`: its attributes that are data."""

    def read(self) -> dict[Key, Any]:
        return self._keyed({name: v for name, v in vars(self.live).items() if is_data(v)})

    def write(self, values: Mapping[Key, Any]) -> None:
        entries, live = self._entries(values), vars(self.live)
        for key in self.read():
            if key.name not in entries:
                del live[key.name]
        live.update((name, overwritten(live.get(name), value)) for name, value in entries.items())
