"""A training state as a value: captured from live objects, mixed, and restored into them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

from trainmem.state.carriers import Key, select
from trainmem.state.compare import differing
from trainmem.state.ranks import gathered
from trainmem.state.values import copied


class Adapter(Protocol):
    """Reads and writes the state of one live object."""

    def read(self) -> dict[Key, Any]:
        """The current values. They may alias live tensors."""

    def write(self, values: Mapping[Key, Any]) -> None:
        """Make the object hold copies of its own keys of `values`, and nothing more."""


class State(Mapping[Key, Any]):
    """An immutable mapping from keys to values. States share the values they have in common."""

    def __init__(self, values: Mapping[Key, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, key: Key) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def only(self, carriers: str | Iterable[str]) -> dict[Key, Any]:
        return {key: self._values[key] for key in select(self._values, carriers)}

    def take(self, carriers: str | Iterable[str], *, source: "State") -> "State":
        """This state, with the named carriers or slots as they are in `source`."""
        return self.take_keys(select({**self._values, **source._values}, carriers), source=source)

    def take_keys(self, keys: Iterable[Key], *, source: "State") -> "State":
        """As `take`, by key. A key that `source` lacks is absent from the result too."""
        if not (keys := list(keys)):
            return self
        values = dict(self._values)
        for key in keys:
            if key in source:
                values[key] = source[key]
            else:
                values.pop(key, None)
        return State(values)

    def differences(self, other: "State") -> list[Key]:
        """In lockstep, where they differ on any rank."""
        of_ranks = gathered(differing(self._values, other._values))
        return list(dict.fromkeys(key for keys in of_ranks for key in keys))


def read_all(adapters: Iterable[Adapter]) -> dict[Key, Any]:
    """The current values, without a copy."""
    return {key: value for adapter in adapters for key, value in adapter.read().items()}


def capture(adapters: Iterable[Adapter], copy: Callable[[Any], Any] = copied) -> State:
    # Under inference mode a copy would be an inference tensor, and crash the next step.
    with torch.inference_mode(False):
        return State(copy(read_all(adapters)))


def restore(adapters: Iterable[Adapter], state: Mapping[Key, Any]) -> None:
    with torch.inference_mode(False):
        for adapter in adapters:
            adapter.write(state)
    torch.clear_autocast_cache()  # it would serve casts of the weights from before the restore
