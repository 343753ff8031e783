"""Take a fingerprint of all that the observer finds, and say what each part of it is."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from itertools import pairwise
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainmem.observe import frameworks
from trainmem.observe.compat.pytorch import SCHEDULER_NOTES, unsaved_buffers
from trainmem.observe.discovery.access_paths import AccessPath, label
from trainmem.observe.discovery.frames import is_local
from trainmem.observe.discovery.kinds import kind_of
from trainmem.observe.discovery.live import Live
from trainmem.observe.discovery.walk import Entry
from trainmem.records.grouping import sample
from trainmem.records.ranks import distributing
from trainmem.state.carriers import WIRING, Key
from trainmem.state.checksums import checksums, combined
from trainmem.state.inventory import is_data_source
from trainmem.state.optimizers import held_parameters, with_modes
from trainmem.state.ranks import rank_and_count
from trainmem.state.sharded import has_sharded_weights
from trainmem.state.values import map_leaves
from trainmem.watching.store import Loader, Part, Role, View

_MOST_LABELS = 8
_MOST_PLAIN = 500  # variables, the script's own first


class Viewer:
    """`averages` are the paths of the weight copies that move like one."""

    def __init__(self, live: Live, averages: Collection[str], *, accumulating: bool) -> None:
        self._live = live
        self._averages = averages
        self._accumulating = accumulating
        self._entries = {entry.path: entry for entry in live.layout.entries}
        self._optimizers = live.of_kind("optimizer")
        self._modules = live.of_kind("module")
        self._trained = _trained(live)
        self._unsaved = {
            (owner, name)
            for owner, module in self._modules.items()
            for name, _ in unsaved_buffers(module)
        }
        self._plain = 0
        self._swaps = any(map(with_modes, self._optimizers.values()))
        self._has_scheduler = bool(live.of_kind("scheduler"))

    def view(self, loaders: list[Loader]) -> View:
        parts: dict[tuple[str, ...], Part] = {}
        places, values = [], []
        for key, value in self._live.read().items():
            if (kind := self._kind_of(key, value)) is None:
                continue
            if (group := (*kind, key.owner)) not in parts:
                parts[group] = self._part(*kind, key.owner)
            name = key.path.removeprefix(key.owner).lstrip(".")
            if self._is_unsettled(key):
                parts[group].unsettled.append(name)
            if kind[1] == "position" and type(value) is int:
                parts[group].count = value
            if key.carrier == WIRING:
                value = self._without_names(key, value)
            places.append((parts[group], name))
            values.append(value if self._is_read_whole(key) else map_leaves(_sampled, value))
        for (part, name), checksum in zip(places, checksums(values), strict=True):
            part.sums[name] = checksum
        return View(list(parts.values()), self._sharded(), loaders)

    def _without_names(self, key: Key, value: Any) -> Any:
        """A resume may reach the same model by another variable, or through another wrapper."""
        if key.slot != "params":
            return value if key.slot == "requires_grad" else bool(value)
        held = [self._live.parameters.get(name) for name in value]
        steps_back = [
            any(
                places.get(id(later), math.inf) < places.get(id(one), -1) for places in self._places
            )
            for one, later in pairwise(held)
        ]
        return [weight is None for weight in held], steps_back  # None if no module has it

    @cached_property
    def _places(self) -> list[dict[int, int]]:
        """For each module, the place of each of its parameters."""
        listed = (module.parameters() for module in self._modules.values())
        return [{id(each): place for place, each in enumerate(own)} for own in listed]

    def _part(self, carrier: str, role: Role, owner: str) -> Part:
        entry = self._entries.get(owner)
        if entry is None:
            return Part(carrier, owner, role, [owner], owner)
        labels = dict.fromkeys([owner, *map(label, entry.access_paths)])
        return Part(carrier, owner, role, list(labels)[:_MOST_LABELS], entry.type_name)

    def _is_read_whole(self, key: Key) -> bool:
        """A save may hold an adapter alone, so frozen weights and data sets are only sampled."""
        if key.carrier == "weights":
            return key.path in self._trained
        return key.carrier not in ("other", "average")

    def _kind_of(self, key: Key, value: Any) -> tuple[str, Role] | None:
        """Its carrier and its role, or None if it is no state that a resume owes."""
        if key.owner in self._live.variables:
            return self._of_variable(self._live.variables[key.owner], value)
        if key.carrier == "rng":
            return "rng", "generator"
        if key.carrier == "other" or key.name in SCHEDULER_NOTES:
            return None
        if key.carrier == "gradients" and not self._accumulating:
            return None
        if key.carrier == "buffers" and self.is_broadcast(key.owner):
            return None
        is_cache = key.carrier == "buffers" and (key.owner, key.name) in self._unsaved
        if is_cache or (
            key.carrier == "optimizer" and not key.name and self._is_wrapper(key.owner)
        ):
            return ("other", "plain") if is_cache else None
        return key.carrier, "state"

    def _is_wrapper(self, owner: str) -> bool:
        """The attributes of torch's and DeepSpeed's optimizers are caches and timers."""
        return frameworks.is_library(type(self._optimizers.get(owner)).__module__)

    def is_broadcast(self, owner: str) -> bool:
        """DDP gives every rank the first one's buffers, before it reads them."""
        parts = self._modules[owner].modules() if rank_and_count()[0] else ()
        ddp = nn.parallel.DistributedDataParallel
        return any(isinstance(part, ddp) and part.broadcast_buffers for part in parts)

    def _of_variable(self, entry: Entry, value: Any) -> tuple[str, Role] | None:
        if entry.path in self._averages:
            return "average", "state"
        if (
            not entry.users
            or entry.path in self._live.layout.batch
            or isinstance(value, str | bytes)
        ):
            return None
        if any(map(self._is_in_schedule, entry.access_paths)):
            return "schedule", "plain"
        parents = [path[:-1] for path in entry.access_paths if len(path) > 2]
        if type(value) is int and not self._beside_averages.isdisjoint(parents):
            return "average", "state"  # its count of updates, on which the decay depends
        holders = [self._live.scope.get(parent) for parent in parents]
        if type(value) is not float and any(map(is_data_source, holders)):
            return "data", "position"
        # An installed framework has thousands of values, none of which the user could act on.
        modules = [type(holders[0]).__module__ if holders else "builtins"]
        if modules[0] in ("builtins", "types", "argparse"):
            modules = [path[0].partition(":")[0] for path in entry.access_paths]
        self._plain += (is_own := any(map(is_local, modules)))
        return ("other", "plain") if is_own and self._plain <= _MOST_PLAIN else None

    def _is_in_schedule(self, path: AccessPath) -> bool:
        """Held by a scheduler's function, as in `lr_lambdas[0].total`. No `state_dict` has it."""
        get = self._live.scope.get
        if path[-1][0] == "item":  # one of a partial's keywords, or of a list of milestones
            path = path[:-1]
        return (
            len(path) > 4
            and isinstance(get(path[:-1]), FunctionType | partial)
            and kind_of(get(path[:-3])) == "scheduler"
        )

    @cached_property
    def _beside_averages(self) -> set[AccessPath]:
        """The objects that hold an average, and are not the whole trainer."""
        averages, optimizers = (
            {
                path[:-1]
                for name in names
                if name in self._entries
                for path in self._entries[name].access_paths
            }
            for names in (self._averages, self._optimizers)
        )
        return averages - optimizers

    def _is_unsettled(self, key: Key) -> bool:
        if self._swaps and key.carrier in ("weights", "optimizer"):
            return True  # a schedule-free optimizer saves other weights than it trains
        if key.carrier == WIRING:
            return key.slot == "requires_grad"
        return key.carrier == "schedule" and not self._has_scheduler  # it is set by hand

    def _sharded(self) -> list[str]:
        optimizers = list(self._optimizers.values())
        partitions = any(frameworks.partitions_state(type(each).__module__) for each in optimizers)
        if partitions or any(map(has_sharded_weights, self._modules.values())):
            return ["weights", "optimizer", "average", WIRING]
        return ["optimizer", WIRING] if distributing(optimizers) else []


def _trained(live: Live) -> set[str]:
    """Also weights that a load may have put in the place of those that an optimizer still holds."""
    held = {id(p): p for each in live.of_kind("optimizer").values() for p in held_parameters(each)}
    in_modules = set(map(id, live.parameters.values()))
    stray_shapes = {weight.shape for identity, weight in held.items() if identity not in in_modules}
    return {
        name
        for name, weight in live.parameters.items()
        if id(weight) in held or (weight.requires_grad and weight.shape in stray_shapes)
    }


def weights_checksum(view: View) -> str:
    return combined(
        sorted(v for p in view.parts if p.carrier == "weights" for v in p.sums.values())
    )


def _sampled(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.flat[:: 1 + leaf.size // 4096]
    return sample(leaf) if isinstance(leaf, Tensor) else leaf


def mark_what_moved(
    view: View, first: View, drawn: Collection[str], fresh: Mapping[str, str]
) -> None:
    """`first` is this process's first view, and `drawn` names the generators that training uses."""
    earlier = {(part.carrier, part.role, part.path): part.sums for part in first.parts}
    for part in view.parts:
        before = earlier.get((part.carrier, part.role, part.path), {})
        if part.role == "generator":
            part.still = [] if part.path in drawn else list(part.sums)
        else:
            part.still = [name for name, value in part.sums.items() if before.get(name) == value]
        if part.role in ("generator", "position"):
            part.fresh = fresh.get(part.path, before.get(""))
