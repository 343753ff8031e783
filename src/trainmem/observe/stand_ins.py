"""What a real job's fingerprint reads in place of a value that is large, or that holds names."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from trainmem.observe.compat.pytorch import unsaved_buffers
from trainmem.observe.discovery.live import Live
from trainmem.state.carriers import WIRING, Key
from trainmem.state.modules import parameters_of
from trainmem.state.optimizers import held_parameters
from trainmem.state.sampling import thinned
from trainmem.state.values import map_leaves


def stand_ins(live: Live, values: Mapping[Key, Any]) -> list[Any]:
    """A save may hold an adapter alone, so what training does not step is only sampled."""
    trained = _trained(live) if any(key.carrier == "weights" for key in values) else set()
    modules = live.of_kind("module").items()
    unsaved = set()
    if any(key.carrier == "buffers" for key in values):
        unsaved = {
            (owner, name) for owner, module in modules for name, _ in unsaved_buffers(module)
        }
    places = _places_by_module(live) if any(key.slot == "params" for key in values) else []
    result = []
    for key, value in values.items():
        is_frozen = key.carrier == "weights" and key.path not in trained
        is_unsaved = key.carrier == "buffers" and (key.owner, key.name) in unsaved
        if key.carrier == WIRING:
            result.append(_without_names(live, places, key, value))
        elif is_frozen or is_unsaved or key.carrier == "average":
            result.append(map_leaves(thinned, value))
        else:
            result.append(value)
    return result


def _trained(live: Live) -> set[str]:
    """Also weights that a load may have put in the place of those that an optimizer still holds."""
    optimizers = live.of_kind("optimizer").values()
    held = {id(weight): weight for optimizer in optimizers for weight in held_parameters(optimizer)}
    in_modules = set(map(id, live.parameters.values()))
    stray_shapes = {weight.shape for identity, weight in held.items() if identity not in in_modules}
    return {
        name
        for name, weight in live.parameters.items()
        if id(weight) in held or (weight.requires_grad and weight.shape in stray_shapes)
    }


def _places_by_module(live: Live) -> list[dict[int, int]]:
    """For each module, the place of each of its parameters."""
    return [
        {id(weight): place for place, weight in enumerate(parameters_of(module).values())}
        for module in live.of_kind("module").values()
    ]


def _without_names(live: Live, places_by_module: list[dict[int, int]], key: Key, value: Any) -> Any:
    """A resume may reach the same model by another variable, or through another wrapper."""
    if key.slot == "requires_grad":
        return value
    if key.slot != "params":
        return bool(value)
    held = [live.parameters.get(name) for name in value]  # None if no module has it

    def steps_back(earlier: Any, later: Any) -> bool:
        return any(
            places.get(id(later), math.inf) < places.get(id(earlier), -1)
            for places in places_by_module
        )

    return [weight is None for weight in held], [steps_back(*pair) for pair in pairwise(held)]
