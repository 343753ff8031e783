"""Notice what the script itself assigns to a module's attributes, between the module's calls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from trainmem.measure.tapes.calls import Held

Place = tuple[int, Any]  # the id of a dict, and a key in it
ABSENT: Any = object()
_NUMBERS = frozenset({bool, int, float, str, type(None)})


class Assignment(NamedTuple):
    places: list[Place]
    function: Callable[..., None]  # takes a value for each


def assign(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def _assign_all(holders: list[dict[Any, Any]], key: Any, *values: Any) -> None:
    for holder, value in zip(holders, values, strict=True):
        assign(holder, key, value)


class Attributes:
    """`holders` are the dicts to look in, and more may be appended to that list."""

    def __init__(self, holders: list[dict[Any, Any]]) -> None:
        self._holders = holders
        self._by_id: dict[int, dict[Any, Any]] = {}
        self.settings: dict[Place, Any] = {}  # plain values, such as a mode or a temperature
        self._tensors: dict[Place, Tensor] = {}
        self._places: dict[int, Place] = {}  # by a tensor's id
        self.set_by_script: dict[Place, None] = {}
        self._by_name: tuple[int, dict[Any, Assignment]] = (0, {})
        self.look()

    def holder(self, place: Place) -> dict[Any, Any]:
        return self._by_id[place[0]]

    def set_by_name(self) -> dict[Any, Assignment]:
        """One function for each name, since a mode is set on hundreds of modules at once."""
        if self._by_name[0] != len(self.set_by_script):
            places: dict[Any, list[Place]] = {}
            for place in self.set_by_script:
                places.setdefault(place[1], []).append(place)
            by_name = {
                name: Assignment(alike, partial(_assign_all, list(map(self.holder, alike)), name))
                for name, alike in places.items()
            }
            self._by_name = (len(self.set_by_script), by_name)
        return self._by_name[1]

    def held(self, tensor: Tensor) -> Held | None:
        place = self._places.get(id(tensor))
        return Held(self.holder(place), place[1]) if place else None

    def look(self, *, at_settings: bool = True) -> tuple[list[Place], list[Place]]:
        """The settings and the tensors that have changed since the last look."""
        known = set(self._by_id)
        self._by_id = {id(holder): holder for holder in self._holders}
        settings, tensors = {}, {}
        for key, holder in self._by_id.items():
            for name, value in holder.items():
                # Under DDP, Lightning sends each call to `training_step` by setting `forward`.
                if type(value) in _NUMBERS or name == "forward":
                    settings[key, name] = value
                elif isinstance(value, Tensor):
                    tensors[key, name] = value
        rebound = [p for p, t in tensors.items() if p[0] in known and self._tensors.get(p) is not t]
        self._tensors = tensors
        self._places = {id(tensor): place for place, tensor in tensors.items()}
        if not at_settings:
            self.settings = {p: v for p, v in settings.items() if p[0] not in known} | self.settings
            return [], rebound
        if settings == self.settings:
            return [], rebound  # and calls go on sharing one dict
        changed = [place for place in self._differing(settings) if place[0] in known]
        self.settings = settings
        return changed, rebound

    def _differing(self, settings: dict[Place, Any]) -> Iterator[Place]:
        for place in {**self.settings, **settings}:
            if self.settings.get(place, ABSENT) != settings.get(place, ABSENT):
                yield place
