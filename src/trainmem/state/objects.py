"""The state of anything else: schedulers, scalers, averages, loaders, a user's own objects."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainmem.state.carriers import Key
from trainmem.state.in_place import Originals, write_into
from trainmem.state.modules import ModuleAdapter
from trainmem.state.snapshot import Adapter
from trainmem.state.values import copied, is_data


def adapter_for(live: Any, carrier: str, owner: str) -> Adapter:
    if isinstance(live, nn.Module):
        return ModuleAdapter(live, owner, carrier=carrier)
    if isinstance(live, torch.amp.GradScaler):
        return ScalerAdapter(live, carrier, owner)
    if hasattr(live, "state_dict") and hasattr(live, "load_state_dict"):
        return StateDictAdapter(live, carrier, owner)
    if isinstance(live, dict | list | Tensor):
        return ContainerAdapter(live, carrier, owner)
    return AttributeAdapter(live, carrier, owner)


class _ObjectAdapter:
    def __init__(self, live: Any, carrier: str, owner: str) -> None:
        self.live, self.carrier, self.owner = live, carrier, owner

    def _keyed(self, entries: Mapping[str, Any]) -> dict[Key, Any]:
        return {Key(self.carrier, self.owner, name): value for name, value in entries.items()}

    def _entries(self, values: Mapping[Key, Any]) -> dict[str, Any]:
        return {key.name: values[key] for key in values if key[:2] == (self.carrier, self.owner)}


class StateDictAdapter(_ObjectAdapter):
    def _state_dict(self) -> Any:
        return self.live.state_dict()

    def read(self) -> dict[Key, Any]:
        state = self._state_dict()
        named = isinstance(state, Mapping) and all(isinstance(k, str) and k for k in state)
        return self._keyed(state if named else {"": state})

    def write(self, values: Mapping[Key, Any]) -> None:
        entries = copied(self._entries(values))
        self.live.load_state_dict(entries.get("", entries))


class StockStateAdapter(StateDictAdapter):
    """Reads through torch's own `state_dict`, since that of a subclass is the user's code."""

    def _state_dict(self) -> Any:
        bases: Any = type(self.live).__mro__
        stock = next(base for base in bases if base.__module__.startswith("torch."))
        return stock.state_dict(self.live)


class ScalerAdapter(StateDictAdapter):
    def write(self, values: Mapping[Key, Any]) -> None:
        super().write(values)
        # A step that was interrupted after `unscale_` would make the next one raise.
        getattr(self.live, "_per_optimizer_states", {}).clear()


class ContainerAdapter(_ObjectAdapter):
    """For a tensor, or a dict or list of values, such as averaged weights."""

    def __init__(self, live: Any, carrier: str, owner: str) -> None:
        super().__init__(live, carrier, owner)
        self._key, self._originals = Key(carrier, owner), Originals(self.read)

    def read(self) -> dict[Key, Any]:
        return {self._key: self.live}

    def write(self, values: Mapping[Key, Any]) -> None:
        if isinstance(self.live, Tensor):
            write_into(self.live, values[self._key])
            return
        self._originals.begin()
        content = self._originals.restored(self._key, values[self._key])
        self.live.clear()
        (self.live.update if isinstance(self.live, dict) else self.live.extend)(content)


class AttributeAdapter(_ObjectAdapter):
    """For an object without `state_dict`: its attributes that are data."""

    def __init__(self, live: Any, carrier: str, owner: str) -> None:
        super().__init__(live, carrier, owner)
        self._originals = Originals(lambda: self._entries(self.read()))

    def read(self) -> dict[Key, Any]:
        return self._keyed({name: v for name, v in vars(self.live).items() if is_data(v)})

    def write(self, values: Mapping[Key, Any]) -> None:
        entries, live = self._entries(values), vars(self.live)
        self._originals.begin()
        for key in self.read():
            if key.name not in entries:
                del live[key.name]
        live.update(
            (name, self._originals.restored(name, value)) for name, value in entries.items()
        )
