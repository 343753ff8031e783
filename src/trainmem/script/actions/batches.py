"""Repair an order of batches that no variable holds, by feeding the reference's to the resume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.observe.tracking.passes import data_in
from trainmem.script.actions.snapshots import Store
from trainmem.script.process.identity import Process
from trainmem.script.protocol import BATCH_ORDER
from trainmem.state.values import copied, map_leaves

_MOST_BYTES = 4 * 2**30


class Batches:
    def __init__(self, process: Process) -> None:
        self.process, self.plan = process, process.plan
        self.feeding = BATCH_ORDER in self.plan.repair
        self.last_dataset: Any = None  # of the loader that yielded last
        self.passes = 0  # that trained, since the save or the load
        self.on_fresh_loader: Callable[[], None] | None = None
        self._fetches = 0  # since the last pass
        self._kept = 0
        self._layout: Layout | None = None
        self._generators: set[str] = set()

    @property
    def needed(self) -> bool:
        return self.feeding or self.plan.keep_batches

    @property
    def _store(self) -> Store:
        return Store(self.plan.details if self.feeding else self.plan.out, self.process.rank)

    def begin(self, layout: Layout, in_step: set[str]) -> None:
        """`in_step` names the generators that agreed before the first batch was drawn.

        What drawing a batch does to them is part of the data's position, so they are fed too.
        """
        found = [entry for entry in layout.found if entry.path in layout.batch]
        self._layout, self._generators = Layout(found, {}, [], batch=layout.batch), in_step

    def fetch(self, original: Any, iterator: Any) -> Any:
        """A loader's next batch. A fed resume ends its epochs where the reference did."""
        if self.on_fresh_loader and not iterator._num_yielded:
            act, self.on_fresh_loader = self.on_fresh_loader, None
            with self.process.unwatched():
                act()
        self._fetches += 1
        end = f"end-{self.passes}-{self._fetches}-{_loader_key(iterator)}" if self.needed else ""
        if self.feeding and iterator._num_yielded and self._store.has(end):
            raise StopIteration
        try:
            batch = original(iterator)
        except StopIteration:
            if self.plan.keep_batches and self.passes:
                with self.process.unwatched():
                    self._store.put(end, None)
            raise
        self.last_dataset = iterator._dataset
        return batch

    def on_pass(self, inputs: Any) -> Any:
        if self._layout is None:
            return inputs
        self.passes, self._fetches = self.passes + 1, 0
        live, name = Live(self._layout, Scope()), f"batch-{self.passes}.pt"
        if self.plan.keep_batches and self._kept < _MOST_BYTES:
            self._kept += self._store.put(name, (data_in(inputs), live.read()))
        if not self.feeding or (kept := self._store.get(name)) is None:
            return inputs
        data, values = kept
        for key, value in values.items():
            if key.owner in live.variables:
                live.write_variable(key.owner, value)
            elif key.owner in self._generators:
                global_adapters()[key.owner].write(values)
        return swapped(inputs, dict(zip(map(id, data_in(inputs)), copied(data), strict=False)))


def swapped(inputs: Any, replacements: dict[int, Tensor]) -> Any:
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), inputs)


def _loader_key(iterator: Any) -> str:
    """The same for one loader in every run, and most likely not for its validation loader."""
    dataset = iterator._dataset
    mapped = not isinstance(dataset, torch.utils.data.IterableDataset)
    size = len(dataset) if mapped and hasattr(dataset, "__len__") else ""
    return f"{type(dataset).__name__}-{size}"
