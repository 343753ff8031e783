"""The one list of what holds a training run's state, and under which carrier.

Snapshots, records and saved states are made from an `Inventory`. The audit finds its objects by
walking the script, and asks `kind_of` and `adapter_of_kind` about each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from trainmem.state.carriers import Key
from trainmem.state.modules import ModuleAdapter
from trainmem.state.objects import AttributeAdapter, adapter_for
from trainmem.state.optimizers import OptimizerAdapter, held_parameters, is_optimizer
from trainmem.state.rng import GENERATORS, GeneratorAdapter, generator_adapters, global_generators
from trainmem.state.snapshot import Adapter

_KINDS: dict[str, Any] = {
    "module": nn.Module,
    "generator": GENERATORS,
    "scheduler": torch.optim.lr_scheduler.LRScheduler,
    "scaler": torch.amp.GradScaler,
    "loader": DataLoader,
}
_CARRIERS = {"scheduler": "schedule", "scaler": "scaler"}
# What their optimizers point at describes the process, such as its rank, and not the training.
_FRAMEWORKS = ("torch", "accelerate", "lightning")

Part = tuple[str, str, Any]  # a carrier, a name and a live object


def kind_of(value: Any) -> str | None:
    """One of `_KINDS`, by type alone: `isinstance` would ask a proxy, and so run its code."""
    kind = type(value)
    if kind.__name__ == "SystemRandom":  # it has no state
        return None
    return next((name for name, types in _KINDS.items() if issubclass(kind, types)), None)


def is_data_source(value: Any) -> bool:
    """A loader, sampler or data set, or an object of the user's own that yields batches."""
    kind = type(value)
    if issubclass(kind, (DataLoader, Dataset, Sampler)):
        return True
    container = issubclass(kind, (nn.Module, Tensor, Mapping, Sequence)) or hasattr(kind, "keys")
    standard = kind.__module__.partition(".")[0] in ("builtins", "collections", "numpy")
    return not (container or standard) and (hasattr(kind, "__next__") or hasattr(kind, "__iter__"))


def adapter_of_kind(kind: str, live: Any, owner: str, names: Mapping[int, str]) -> Adapter:
    """`names` maps the id of each parameter to its name."""
    if kind == "module":
        return ModuleAdapter(live, owner)
    if kind == "optimizer":
        return OptimizerAdapter(live, owner, names)
    if kind == "generator":
        return GeneratorAdapter(live, owner)
    return adapter_for(live, _CARRIERS[kind], owner)


def optimizer_helpers(optimizer: Any, owner: str) -> list[Part]:
    """The random generators, and the objects of its own library, in an optimizer's attributes."""
    helpers = []
    for name, live in vars(optimizer).items():
        if is_optimizer(live):
            helpers += optimizer_helpers(live, f"{owner}.{name}")
        elif kind_of(live) == "generator" or _is_helper_object(live, optimizer):
            helpers.append(("optimizer", f"{owner}.{name}", live))
    return helpers


def _is_helper_object(live: Any, optimizer: Any) -> bool:
    library = type(live).__module__.partition(".")[0]
    if library in _FRAMEWORKS or library != type(optimizer).__module__.partition(".")[0]:
        return type(live) is SimpleNamespace
    return hasattr(live, "__dict__") and not isinstance(live, nn.Module | Tensor | Mapping | Enum)


def source_helpers(source: Any, owner: str) -> list[Part]:
    """Without a `state_dict`, the generators in its attributes are part of a source's position."""
    if hasattr(source, "state_dict"):
        return []
    attributes = getattr(source, "__dict__", {}).items()
    return [("data", f"{owner}.{name}", v) for name, v in attributes if kind_of(v) == "generator"]


def helper_adapters(helpers: Sequence[Part]) -> list[Adapter]:
    return [
        GeneratorAdapter(live, owner, carrier)
        if isinstance(live, GENERATORS)
        else AttributeAdapter(live, carrier, owner)
        for carrier, owner, live in helpers
    ]


@dataclass(frozen=True)
class Inventory:
    """The live objects of one training run. Its properties look at them anew on each use."""

    model: nn.Module
    optimizers: Sequence[Any]
    schedulers: Sequence[Any] = ()
    scaler: Any = None
    average: Any = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    accumulation: Any = None  # counts the batches since the last update
    copy_frozen: bool = True
    shared_once: bool = False  # leave the model out of an average or extra that refers to it

    @property
    def modules(self) -> dict[str, nn.Module]:
        named = {"model": self.model, "average": self.average, **self.extras}
        return {name: part for name, part in named.items() if isinstance(part, nn.Module)}

    @property
    def parameter_names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self.model.named_parameters()}

    @property
    def loose_parameters(self) -> list[Tensor]:
        """Tensors that are trained but belong to no module, such as a loss's temperature."""
        known = {id(p) for module in self.modules.values() for p in module.parameters()}
        return [p for o in self.optimizers for p in held_parameters(o) if id(p) not in known]

    @property
    def generators(self) -> dict[str, Any]:
        """The global random generators, those in `extras`, and those that modules own."""
        owned = {
            ".".join(filter(None, (owner, path, name))): value
            for owner, module in self.modules.items()
            for path, child in module.named_modules()
            for name, value in vars(child).items()
            if isinstance(value, GENERATORS) and kind_of(value)
        }
        given = {f"extras.{n}": v for n, v in self.extras.items() if isinstance(v, GENERATORS)}
        return {**global_generators(), **owned, **given}

    @property
    def frozen(self) -> dict[Key, Tensor]:
        """The weights that `adapters` leaves out."""
        return {
            Key("weights", "model", name): parameter
            for name, parameter in self.model.named_parameters()
            if not (self.copy_frozen or parameter.requires_grad)
        }

    @property
    def parts(self) -> list[Part]:
        """The carrier, name and object of each part but the model, optimizers and generators."""
        parts = [("schedule", *named) for named in numbered("scheduler", self.schedulers)]
        parts += [("scaler", "scaler", self.scaler), ("average", "average", self.average)]
        parts += [
            ("data" if is_data_source(live) else "other", name, live)
            for name, live in self.extras.items()
            if not isinstance(live, GENERATORS)
        ]
        return [part for part in parts if part[2] is not None]

    @property
    def helpers(self) -> list[Part]:
        """What optimizers and data sources keep in objects that their own adapters pass over."""
        helpers = []
        for owner, optimizer in numbered("optimizer", self.optimizers):
            helpers += optimizer_helpers(optimizer, owner)
        for owner, live in self.extras.items():
            if is_data_source(live):
                helpers += source_helpers(live, owner)
        return helpers

    @property
    def adapters(self) -> list[Adapter]:
        """For all of the state but `frozen` and `generators`. Weights come before optimizers."""
        frozen = {id(parameter) for parameter in self.frozen.values()}
        adapters: list[Adapter] = [
            ModuleAdapter(self.model, "model", keep=lambda p: id(p) not in frozen)
        ]
        if loose := self.loose_parameters:
            container: Any = nn.Module()
            container._parameters.update((str(index), p) for index, p in enumerate(loose))
            adapters.append(ModuleAdapter(container, "parameters"))
        names = self.parameter_names
        adapters += [
            OptimizerAdapter(o, n, names) for n, o in numbered("optimizer", self.optimizers)
        ]
        adapters += [
            ModuleAdapter(live, owner, carrier=carrier, without=self.model)
            if self.shared_once and isinstance(live, nn.Module)
            else adapter_for(live, carrier, owner)
            for carrier, owner, live in self.parts
        ]
        if self.accumulation is not None:
            adapters.append(AttributeAdapter(self.accumulation, "gradients", "accumulation"))
        return adapters + helper_adapters(self.helpers)

    @property
    def all_adapters(self) -> list[Adapter]:
        """`adapters`, and last those of the generators."""
        return [*self.adapters, *generator_adapters(self.generators)]


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def numbered(kind: str, parts: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(kind if len(parts) == 1 else f"{kind}[{i}]", part) for i, part in enumerate(parts)]
