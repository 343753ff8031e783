"""The objects that hold a script's state, and their values where the recording began."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from trainmem.observe.compat.fsdp import as_sharded, parameter_groups, reshard
from trainmem.observe.discovery.live import surveyed
from trainmem.observe.frameworks import only_logs
from trainmem.state.carriers import Key
from trainmem.state.checksums import tensor_checksum
from trainmem.state.compare import differing
from trainmem.state.frozen import BACKUP_BYTES
from trainmem.state.modules import ModuleAdapter
from trainmem.state.objects import adapter_for
from trainmem.state.optimizers import OptimizerAdapter, held_parameters, nested
from trainmem.state.rng import GeneratorAdapter, global_generators
from trainmem.state.snapshot import Adapter, capture, read_all, restore
from trainmem.state.storage import Place
from trainmem.state.values import byte_count, tensors


class Holdings:
    """Finds them through the running frames. `stepped` are optimizers that were seen to step."""

    def __init__(self, stepped: Iterable[Any]) -> None:
        with as_sharded():
            live = surveyed()
        self.live = live
        by_id = {id(o): o for o in (*live.of_kind("optimizer").values(), *stepped)}
        inner = {id(layer) for optimizer in by_id.values() for layer in nested(optimizer)[1:]}
        self.optimizers = [optimizer for key, optimizer in by_id.items() if key not in inner]
        self.schedulers = live.of_kind("scheduler")
        self.scalers = live.of_kind("scaler")
        self.averages = {
            path: live.scope.get(live.variables[path].access_paths[0])
            for path in live.layout.weight_copies
            if path in live.variables
        }
        generators = {**live.of_kind("generator"), **global_generators()}
        names = {id(generator): name for name, generator in generators.items()}
        self.generators = [GeneratorAdapter(generators[name], name) for name in names.values()]
        self.trained = {id(p): p for o in self.optimizers for p in held_parameters(o)}
        self.roots: dict[str, nn.Module] = {}  # the outermost modules that the recording touched
        self.devices: dict[str, Any] = {}
        self.holders: list[dict[Any, Any]] = [a for a in self.averages.values() if type(a) is dict]
        self._state = {id(t): t for t in tensors([*self.trained.values(), *self.averages.values()])}
        self._slots: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # of the optimizers
        self.tallies: dict[str, Any] = {}
        self._untouched: dict[int, tuple[str, nn.Module]] = {}  # by each part of a root
        self._touched: set[int] = set()
        self._adapters: list[Adapter] = []
        self._start: dict[Key, Any] = {}
        self._not_copied: dict[Key, tuple[Tensor, int]] = {}
        self._take_snapshot(live.of_kind("module"))

    def _take_snapshot(self, modules: dict[str, nn.Module]) -> None:
        with as_sharded():
            for name, root in sorted(
                modules.items(), key=lambda pair: len(list(pair[1].modules()))
            ):
                parts = (*root.modules(), *root.parameters(), *root.buffers())
                self._untouched.update((id(part), (name, root)) for part in parts)
                self._state.update((id(part), part) for part in parts if isinstance(part, Tensor))
        for parameter in self.trained.values():
            self.touch(parameter)
        loose: Any = nn.Module()
        outside = [p for key, p in self.trained.items() if key not in self._touched]
        loose._parameters.update((str(index), p) for index, p in enumerate(outside))
        self._keep(ModuleAdapter(loose, "parameters"), *self.generators)
        for index, optimizer in enumerate(self.optimizers):
            self._keep(OptimizerAdapter(optimizer, f"optimizer[{index}]", {}))
        named = {"schedule": self.schedulers, "scaler": self.scalers, "average": self.averages}
        for carrier, objects in named.items():
            self._keep(*(adapter_for(held, carrier, name) for name, held in objects.items()))
        self.note_optimizer_state()

    def _keep(self, *adapters: Adapter) -> None:
        self._adapters += adapters
        self._start.update(capture(adapters, Place("cpu").copy))

    def note_optimizer_state(self) -> None:
        layers = [layer for optimizer in self.optimizers for layer in nested(optimizer)]
        slots = tensors([getattr(layer, "state", None) for layer in layers])
        self._slots.update((id(tensor), tensor) for tensor in slots)

    def add_tallies(self, tallies: dict[str, Tensor]) -> None:
        self.tallies = {"tallies": tallies}
        self._keep(adapter_for(tallies, "other", "tallies"))

    def is_state(self, tensor: Tensor) -> bool:
        is_known = id(tensor) in self._state or id(tensor) in self._slots
        return is_known or isinstance(tensor, nn.Parameter)

    def touch(self, part: Tensor | nn.Module) -> None:
        """Before a call can change it, take a snapshot of the outermost module that it is in."""
        if id(part) in self._touched:
            return
        if id(part) in self._untouched:
            self._add_root(*self._untouched[id(part)])
        elif isinstance(part, nn.Module):
            self._add_root(f"{type(part).__name__} {len(self.roots)}", part)

    def _add_root(self, name: str, root: nn.Module) -> None:
        with as_sharded():
            weights = dict(root.named_parameters())
            copied = self._may_change(list(weights.values()))
            self._keep(ModuleAdapter(root, name, keep=lambda weight: id(weight) in copied))
            held = [*weights.values(), *root.buffers()]
        for path, weight in weights.items():
            if id(weight) not in copied:
                self._not_copied[Key("weights", name, path)] = (weight, tensor_checksum(weight))
        self.roots[name] = root
        self.devices[name] = {tensor.device for tensor in held}
        self._touched.update(map(id, (*root.modules(), *held)))
        self._state.update((id(tensor), tensor) for tensor in held)
        for module in root.modules():
            if not only_logs(type(module).__module__):
                self.holders += [vars(module), module._buffers]
                self.holders += [vars(group) for group in parameter_groups(module)]

    def _may_change(self, weights: list[Any]) -> set[int]:
        """A large frozen weight is left out, unless it could be a teacher's or an average's."""
        frozen = [weight for weight in weights if id(weight) not in self.trained]
        if byte_count(frozen) <= BACKUP_BYTES:
            return set(map(id, weights))
        shapes = {weight.shape for weight in self.trained.values()}
        return {id(weight) for weight in weights if weight.shape in shapes}

    def read(self) -> dict[Key, Any]:
        with as_sharded():
            return read_all(self._adapters)

    def changed(self) -> list[Key]:
        return differing(self.read(), self._start)

    def changed_without_a_copy(self) -> list[Key]:
        kept = self._not_copied.items()
        return [key for key, (weight, before) in kept if tensor_checksum(weight) != before]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        with as_sharded():
            before = capture(self._adapters, Place("cpu").copy)
        try:
            yield
        finally:
            for root in self.roots.values():
                reshard(root)
            restore(reversed(self._adapters), before)

    def rewind(self) -> None:
        for name, root in self.roots.items():
            reshard(root)
            # Lightning moves everything to the CPU when its loop is left.
            before = self.devices[name]
            if len(before) == 1 and {p.device for p in root.parameters()} - before:
                root.to(*before)
                for optimizer in self.optimizers:
                    optimizer.state.clear()
        # Two modules may share a part, and the snapshot that was taken first has its start.
        restore(reversed(self._adapters), self._start)
