"""The state of this process, read and written along a layout, which may be another run's."""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from trainmem import privacy
from trainmem.observe.discovery.access_paths import MISSING, AccessPath, Scope
from trainmem.observe.discovery.iterators import is_iterator, upcoming
from trainmem.observe.discovery.kinds import Kind, held_still, is_plain, kind_of
from trainmem.observe.discovery.layout import Layout, named_parameters, survey
from trainmem.observe.discovery.links import LinkAdapter, LooseParameters, SharedState
from trainmem.observe.discovery.walk import LayoutEntry, Walk
from trainmem.observe.discovery.weight_copies import is_under
from trainmem.state.carriers import ORDER, WIRING, Key
from trainmem.state.compare import identical
from trainmem.state.in_place import laid_out_like
from trainmem.state.inventory import adapter_of_kind
from trainmem.state.modules import ModuleAdapter, ModuleTensors
from trainmem.state.objects import StockStateAdapter
from trainmem.state.optimizers import OptimizerAdapter, held_parameters, is_hyperparameter
from trainmem.state.rng import GeneratorAdapter, current_device, global_generators
from trainmem.state.sampling import thinned
from trainmem.state.snapshot import Adapter
from trainmem.state.values import copied, has_data, local, map_leaves, tensors
from trainmem.state.wiring import ModuleWiring, OptimizerWiring

TORCH_GENERATOR = "torch.default_generator"
DEVICE_GENERATOR = "the default generator of this rank's device"
_PARAMETER = "<parameter> "  # marks a dict key that stands for a parameter, or for its id
_PARAMETER_ID = "<id of> "
_CARRIERS_OF: dict[type, tuple[str, ...]] = {
    ModuleAdapter: ("weights", "buffers", "gradients", "average"),
    ModuleTensors: ("weights", "buffers", "gradients", "average"),
    ModuleWiring: (WIRING, "other"),
    OptimizerAdapter: ("optimizer", "schedule"),
    OptimizerWiring: (WIRING, "weights"),
    SharedState: (WIRING,),
    LooseParameters: (WIRING,),
    GeneratorAdapter: ("rng",),
}


def global_adapters() -> dict[str, GeneratorAdapter]:
    """Each rank has another device, but its generator goes by one name, and so is one cause."""
    names = {"torch": TORCH_GENERATOR, "numpy": "numpy.random", current_device(): DEVICE_GENERATOR}
    named = {names.get(name, name): generator for name, generator in global_generators().items()}
    return {name: GeneratorAdapter(generator, name) for name, generator in named.items()}


class Live:
    def __init__(self, layout: Layout, scope: Scope) -> None:
        privacy.allow(layout.spelled)
        self.layout = layout
        self.scope = scope
        self.replaced: dict[int, Tensor] = {}  # the tensors that a write took out of variables
        self.variables = {entry.path: entry for entry in layout.of_kind("variable")}
        self._connect()

    @functools.cached_property
    def walk(self) -> Walk:
        """Of this process."""
        return Walk(self.scope)

    def _find(self, entry: LayoutEntry) -> Any:
        values = list(map(self.scope.get, entry.access_paths))
        if self.scope.is_light:  # a loop's variable may have gone on to another object since
            values.sort(key=lambda value: id(value) != entry.identity)
        for value in values:
            if kind_of(value, is_light=self.scope.is_light) == entry.kind:
                return value
        if entry.kind in ("generator", "loader") or self.scope.is_light:
            return MISSING
        # A resume may go through other functions. Then the only one of a type is the same thing.
        here = [other for other in self.walk.entries if other.type_name == entry.type_name]
        there = [other for other in self.layout.entries if other.type_name == entry.type_name]
        return self.scope.get(here[0].access_paths[0]) if len(here) == len(there) == 1 else MISSING

    def of_kind(self, kind: Kind) -> dict[str, Any]:
        paths = (entry.path for entry in self.layout.of_kind(kind))
        return {path: self.objects[path] for path in paths if path in self.objects}

    def _connect(self) -> None:
        self.objects = {
            entry.path: value
            for entry in self.layout.entries
            if entry.kind != "variable" and (value := self._find(entry)) is not MISSING
        }
        self.parameters = named_parameters(self.of_kind("module"))
        self._markers: dict[int, str] = {id(p): name for name, p in self.parameters.items()}
        self.adapters: dict[str, list[Adapter]] = {n: [a] for n, a in global_adapters().items()}
        optimizers = list(self.of_kind("optimizer").values())
        for link in self.layout.links:
            self.adapters[link.owner] = [LinkAdapter(link, self.scope, optimizers)]
        shared = set(map(id, global_generators().values()))
        for entry in self.layout.entries:
            live = self.objects.get(entry.path)
            if live is not None and entry.kind != "loader" and id(live) not in shared:
                self.adapters[entry.path] = self._adapters(entry.kind, live, entry.path)

    def _adapters(self, kind: Kind, live: Any, path: str) -> list[Adapter]:
        if self.scope.is_light and kind == "module":
            return [ModuleTensors(live, path), ModuleWiring(live, path)]
        if self.scope.is_light and kind in ("scheduler", "scaler"):
            return [StockStateAdapter(live, "scaler" if kind == "scaler" else "schedule", path)]
        if kind != "optimizer":
            wiring = [ModuleWiring(live, path)] if kind == "module" else []
            return [adapter_of_kind(kind, live, path, {}), *wiring]
        held = self.layout.held[path]
        # A stray tensor goes by the name of the parameter that the reference has there.
        names = {id(p): n for p, n in zip(held_parameters(live), held, strict=False) if n}
        reached = map(self.scope.get, self.layout.released.get(path, ()))
        released = [tensor for tensor in reached if isinstance(tensor, Tensor)]
        loose = [index for index, name in enumerate(held) if name is None]
        return [
            OptimizerAdapter(live, path, names | self._markers, released),
            OptimizerWiring(live, path, self.parameters, loose, released),
            SharedState(path, self.of_kind("optimizer")),
            LooseParameters(live, path, self.layout.loose_paths.get(path, {}), self.scope),
        ]

    def read(self, carriers: Collection[str] = ORDER) -> dict[Key, Any]:
        """Plain data only. The values may alias live tensors."""
        values = {}
        for owner, adapters in self.adapters.items():
            for adapter in adapters:
                if any(carrier in carriers for carrier in _CARRIERS_OF.get(type(adapter), ORDER)):
                    values.update(self._portable(adapter, owner, carriers))
        for path in self.variables:
            key = self.variable_key(path)
            if key.carrier in carriers and (aliases := self.aliases(path)):
                values[key] = self.without_parameters(aliases[0])
        return values

    def variable_key(self, path: str) -> Key:
        return Key("average" if path in self.layout.weight_copies else "other", path)

    def aliases(self, path: str) -> list[Any]:
        """What each access path of a variable leads to here. In the reference it is one object."""
        access_paths = self.variables[path].access_paths
        if self.scope.is_light and path not in self.layout.weight_copies:
            return self._sample_at(access_paths)
        values = map(self._value_at, access_paths)
        return [value for value in values if value is not MISSING]

    def _sample_at(self, access_paths: list[AccessPath]) -> list[Any]:
        """Of the first value that is there. In this run's own layout the others are the same."""
        for value in map(self.scope.get, access_paths):
            value = thinned(upcoming(value) if is_iterator(value) else value)
            if is_plain(value):
                return [value]
        return []

    def _value_at(self, access_path: AccessPath) -> Any:
        value = self.scope.get(access_path)
        value = upcoming(value) if is_iterator(value) else value
        return held_still(value) if is_plain(value) else MISSING

    def has(self, owner: str) -> bool:
        """Does this process have a counterpart? A variable not yet bound is never read."""
        if owner not in self.variables:
            return owner in self.adapters
        return bool(self.aliases(owner)) or any(
            map(self._is_gap, self.variables[owner].access_paths)
        )

    def _is_gap(self, access_path: AccessPath) -> bool:
        """Is this an attribute or an entry that its object lacks?"""
        kind = access_path[-1][0]
        parent = self.scope.get(access_path[:-1])
        if kind in ("name", "entry") or self.scope.get(access_path) is not MISSING:
            return False
        return isinstance(parent, dict) if kind == "item" else hasattr(parent, "__dict__")

    def _portable(self, adapter: Adapter, owner: str, carriers: Collection[str]) -> dict[Key, Any]:
        kept = {}
        for key, value in adapter.read().items():
            # The walk takes a module's attributes one by one, and inner optimizers by themselves.
            is_covered = type(adapter) is ModuleAdapter and key.carrier in (WIRING, "other")
            if is_covered or key.owner != owner:
                continue
            key = self._relabelled(key)
            if key.carrier not in carriers or (key.carrier == "gradients" and is_zero(value)):
                continue
            value = self.without_parameters(value)
            if is_plain(value):
                kept[key] = value
        return kept

    def _relabelled(self, key: Key) -> Key:
        if key.owner not in self.objects:  # an inner optimizer, read through its wrapper
            return key
        if key.carrier == "schedule" and key.name.startswith("param_groups["):
            is_setting = is_hyperparameter(self.objects[key.owner], key.slot)
            return _without_private_slot(key if is_setting else key._replace(carrier="optimizer"))
        if key.carrier == "optimizer":
            return _without_private_slot(key)
        if key.carrier in ("weights", "buffers"):
            for owner, prefix in self.layout.copied_modules:
                if key.owner == owner and is_under(key.name, prefix):
                    return key._replace(carrier="average")
        return key

    def without_parameters(self, value: Any) -> Any:
        """Dicts keyed by a parameter or its id, keyed by its name instead."""
        if not isinstance(value, dict):
            return value

        def named(key: Any) -> Any:
            if id(key) in self._markers:
                return _PARAMETER + self._markers[id(key)]
            return _PARAMETER_ID + self._markers[key] if key in self._markers else key

        return {named(key): self.without_parameters(item) for key, item in value.items()}

    def _with_parameters(self, value: Any, like: Any) -> Any:
        if not isinstance(value, dict):
            return value
        like = like if isinstance(like, dict) else {}
        rebuilt = copy.copy(like)  # keeps a defaultdict's kind
        rebuilt.clear()
        for key, item in value.items():
            if isinstance(key, str) and key.startswith(_PARAMETER):
                key = self.parameters[key.removeprefix(_PARAMETER)]
            elif isinstance(key, str) and key.startswith(_PARAMETER_ID):
                key = id(self.parameters[key.removeprefix(_PARAMETER_ID)])
            rebuilt[key] = self._with_parameters(item, like.get(key))
        return rebuilt

    def write(self, keys: list[Key], source: Mapping[Key, Any]) -> None:
        """Give these keys the values that they have in `source`, or none."""
        by_owner = defaultdict(list)
        for key in keys:
            by_owner[key.owner].append(key)
        for owner, wanted in by_owner.items():
            if owner in self.variables:
                self.write_variable(owner, source[wanted[0]])
            for adapter in self.adapters.get(owner, ()):
                self._write_adapter(adapter, wanted, source)
        if any(key.carrier == WIRING for key in keys):
            self._connect()

    def _write_adapter(self, adapter: Adapter, keys: list[Key], source: Mapping[Key, Any]) -> None:
        values = adapter.read()
        adapters_keys = {self._relabelled(key): key for key in values}
        carriers = _CARRIERS_OF.get(type(adapter), ORDER)
        keys = [key for key in keys if key.carrier in carriers]
        for key in keys:
            in_group = key.carrier == "optimizer" and key.name.startswith("param_groups[")
            target = adapters_keys.get(key, key._replace(carrier="schedule") if in_group else key)
            if key in source:
                values[target] = self._with_parameters(source[key], values.get(target))
            else:
                values.pop(target, None)
        if keys and isinstance(adapter, OptimizerAdapter):
            new = [key for key in keys if key in values and key not in adapters_keys]
            values |= adapter.placed({key: values[key] for key in new})
        if keys:
            adapter.write(self._placed_gradients(values, keys))

    def _placed_gradients(self, values: dict[Key, Any], keys: list[Key]) -> dict[Key, Any]:
        for key in keys:
            if key.carrier == "gradients" and key in values:
                values[key] = laid_out_like(self.parameters[f"{key.owner}.{key.name}"], values[key])
        return values

    def write_variable(self, path: str, value: Any) -> None:
        access_paths = self.variables[path].access_paths
        new = _like(self._with_parameters(copied(value), None), self.aliases(path))
        iterator = iter(new) if isinstance(new, list) else None  # one for all of its names
        for access_path in access_paths:
            old = self.scope.get(access_path)
            if old is MISSING and not self._is_gap(access_path):
                continue
            self.replaced.update(zip(map(id, tensors(old)), tensors(new), strict=False))
            # A batch is rebound, since it may be a view of the data set. A list is refilled,
            # since an iterator may be running over it.
            if is_iterator(old):
                self.scope.set(access_path, iterator)
            elif path in self.layout.batch or not _refilled(old, new):
                self.scope.set(access_path, new)

    def paths_that_differ(self, path: str, value: Any) -> list[AccessPath]:
        return [
            access_path
            for access_path in self.variables[path].access_paths
            if not identical(self.without_parameters(self._value_at(access_path)), value)
        ]


def surveyed(inputs: Any = ()) -> Live:
    """All the state that the running script reaches. `inputs` are as for `survey`."""
    scope = Scope()
    return Live(survey(scope, inputs), scope)


def _without_private_slot(key: Key) -> Key:
    """Libraries name most fields of an optimizer, but a script may add some from its data."""
    if not isinstance(key.slot, str) or privacy.looks_like_a_name(key.slot):
        return key
    return key._replace(slot=privacy.shown_name(key.slot, after=key.name))


def is_zero(gradient: Tensor) -> bool:
    if not has_data(gradient):
        return True
    shard = local(gradient)
    return not (shard.coalesce().values() if shard.is_sparse else shard.to_dense()).any()


def _like(value: Any, present: list[Any]) -> Any:
    """`value`, with each shard in it made a DTensor like the one that it replaces."""
    old = tensors(present[:1])
    new = tensors(value)
    if len(old) != len(new):
        return value
    sharded = {id(n): o for n, o in zip(new, old, strict=True) if local(o) is not o}
    return map_leaves(lambda x: laid_out_like(sharded[id(x)], x) if id(x) in sharded else x, value)


def _refilled(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        entries = dict(new)
        old.clear()
        old.update(entries)
        return True
    if type(old) is type(new) and isinstance(old, list | deque):
        items = list(new)
        old.clear()
        old.extend(items)
        return True
    return False
