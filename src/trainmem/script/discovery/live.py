"""The state of this process, read and written along the reference's layout."""

import copy
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainmem.script.discovery.access_paths import MISSING, Route, Scope, attributes
from trainmem.script.discovery.layout import Layout, named_parameters
from trainmem.script.discovery.walk import Found, is_plain, kind_of, walk
from trainmem.script.discovery.weight_copies import is_under
from trainmem.state.carriers import WIRING, Key
from trainmem.state.compare import identical
from trainmem.state.modules import ModuleAdapter
from trainmem.state.objects import adapter_for
from trainmem.state.optimizers import OptimizerAdapter, held_parameters
from trainmem.state.rng import GeneratorAdapter, global_generators
from trainmem.state.snapshot import Adapter
from trainmem.state.values import copied, map_leaves, tensors
from trainmem.state.wiring import ModuleWiring, OptimizerWiring

TORCH_GENERATOR = "torch.default_generator"
_GLOBAL_NAMES = {"torch": TORCH_GENERATOR, "numpy": "numpy.random"}
_PARAMETER = "<parameter> "  # marks a dict key that stands for a parameter, or for its id
_PARAMETER_ID = "<id of> "


def global_adapters() -> dict[str, GeneratorAdapter]:
    named = {_GLOBAL_NAMES.get(name, name): g for name, g in global_generators().items()}
    return {name: GeneratorAdapter(generator, name) for name, generator in named.items()}


class Live:
    def __init__(self, layout: Layout, scope: Scope) -> None:
        self.layout, self.scope = layout, scope
        self.replaced: dict[int, Tensor] = {}  # the tensors that a write took out of variables
        self._own_walk: list[Found] | None = None
        self.objects = {
            entry.path: value
            for entry in layout.found
            if entry.kind != "variable" and (value := self._find(entry)) is not MISSING
        }
        self.variables = {entry.path: entry for entry in layout.of_kind("variable")}
        self._connect()

    def _find(self, entry: Found) -> Any:
        for route in entry.routes:
            if kind_of(value := self.scope.get(route)) == entry.kind:
                return value
        if entry.kind in ("generator", "loader"):
            return MISSING
        # A resume may go through other functions. Then the only one of a type is the same thing.
        self._own_walk = walk(self.scope) if self._own_walk is None else self._own_walk
        ours, theirs = (
            [other for other in found if other.type_name == entry.type_name]
            for found in (self._own_walk, self.layout.found)
        )
        return self.scope.get(ours[0].routes[0]) if len(ours) == len(theirs) == 1 else MISSING

    def of_kind(self, kind: str) -> dict[str, Any]:
        paths = (entry.path for entry in self.layout.of_kind(kind))
        return {path: self.objects[path] for path in paths if path in self.objects}

    def _connect(self) -> None:
        self.parameters = named_parameters(self.of_kind("module"))
        adapters: dict[str, list[Adapter]] = {n: [h] for n, h in global_adapters().items()}
        for path, module in self.of_kind("module").items():
            adapters[path] = [ModuleAdapter(module, path), ModuleWiring(module, path)]
        for path, optimizer in self.of_kind("optimizer").items():
            held = self.layout.held[path]
            # A stray tensor goes by the name of the parameter that the reference has there.
            names = {id(p): n for p, n in zip(held_parameters(optimizer), held, strict=False) if n}
            names.update((id(parameter), name) for name, parameter in self.parameters.items())
            loose = [index for index, name in enumerate(held) if name is None]
            adapters[path] = [
                OptimizerAdapter(optimizer, path, names),
                OptimizerWiring(optimizer, path, self.parameters, loose),
            ]
        for kind, carrier in (("scheduler", "schedule"), ("scaler", "scaler")):
            adapters.update(
                {p: [adapter_for(o, carrier, p)] for p, o in self.of_kind(kind).items()}
            )
        shared = [id(generator) for generator in global_generators().values()]
        for path, generator in self.of_kind("generator").items():
            if id(generator) not in shared:
                adapters[path] = [GeneratorAdapter(generator, path)]
        self.adapters = adapters
        self._markers: dict[int, str] = {id(p): name for name, p in self.parameters.items()}

    def read(self) -> dict[Key, Any]:
        """Plain data only. The values may alias live tensors."""
        values = {}
        for owner, adapters in self.adapters.items():
            for adapter in adapters:
                values.update(self._portable(adapter, adapter.read(), owner))
        for path in self.variables:
            if aliases := self.aliases(path):
                values[self.variable_key(path)] = self.without_parameters(aliases[0])
        return values

    def variable_key(self, path: str) -> Key:
        return Key("average" if path in self.layout.shadows else "other", path)

    def aliases(self, path: str) -> list[Any]:
        """What each route of a variable leads to here. In the reference it is one object."""
        found = (self.scope.get(route) for route in self.variables[path].routes)
        return [value for value in found if value is not MISSING and is_plain(value)]

    def has(self, owner: str) -> bool:
        """Does this process have a counterpart? A variable not yet bound is never read."""
        if owner not in self.variables:
            return owner in self.adapters
        return bool(self.aliases(owner)) or any(map(self._is_gap, self.variables[owner].routes))

    def _is_gap(self, route: Route) -> bool:
        """Is this an attribute or an entry that its object lacks?"""
        kind, parent = route[-1][0], self.scope.get(route[:-1])
        if kind == "name" or self.scope.get(route) is not MISSING:
            return False
        return isinstance(parent, dict) if kind == "item" else bool(attributes(parent))

    def _portable(self, adapter: Adapter, values: Mapping[Key, Any], owner: str) -> dict[Key, Any]:
        kept = {}
        for key, value in values.items():
            # The walk takes a module's attributes one by one, and inner optimizers by themselves.
            covered = isinstance(adapter, ModuleAdapter) and key.carrier in (WIRING, "other")
            idle = key.carrier == "gradients" and not value.to_dense().any()
            if key.owner == owner and not (covered or idle):
                value = self.without_parameters(value)
                if is_plain(value):
                    kept[self._relabelled(key)] = value
        return kept

    def _relabelled(self, key: Key) -> Key:
        shadow = any(
            key.owner == o and is_under(key.name, p) for o, p in self.layout.shadow_modules
        )
        stored = key.carrier in ("weights", "buffers")
        return key._replace(carrier="average") if shadow and stored else key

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
        own = {self._relabelled(key): key for key in values}
        carriers = {
            ModuleAdapter: ("weights", "buffers", "gradients", "average"),
            ModuleWiring: (WIRING, "other"),
            OptimizerAdapter: ("optimizer", "schedule"),
            OptimizerWiring: (WIRING, "weights"),
        }.get(type(adapter))
        keys = [key for key in keys if carriers is None or key.carrier in carriers]
        for key in keys:
            target = own.get(key, key)
            if key in source:
                values[target] = self._with_parameters(source[key], values.get(target))
            else:
                values.pop(target, None)
        if keys:
            adapter.write(values)

    def write_variable(self, path: str, value: Any, *, in_place: bool = True) -> None:
        routes = self.variables[path].routes
        new = _like(self._with_parameters(copied(value), None), self.aliases(path))
        for route in routes:
            old = self.scope.get(route)
            if old is MISSING and not self._is_gap(route):
                continue
            self.replaced.update(zip(map(id, tensors(old)), tensors(new), strict=False))
            # A batch is rebound, since it may be a view of the data set. A list is refilled,
            # since an iterator may be running over it.
            if not (in_place and path not in self.layout.batch and _refilled(old, new)):
                self.scope.set(route, new)

    def variable_differs(self, path: str, value: Any) -> bool:
        aliases = [self.without_parameters(alias) for alias in self.aliases(path)]
        return not aliases or not all(identical(alias, value) for alias in aliases)


def _like(value: Any, present: list[Any]) -> Any:
    """`value`, on the device of what it replaces."""
    found = tensors(present)
    if not found:
        return value
    return map_leaves(lambda x: x.to(found[0].device) if isinstance(x, Tensor) else x, value)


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
