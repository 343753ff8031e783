"""Repairs an order of batches that no variable holds, by feeding the reference's to the resume."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainmem.script.actions.snapshots import load, store
from trainmem.script.discovery.access_paths import Scope
from trainmem.script.discovery.layout import Layout
from trainmem.script.discovery.live import Live, global_adapters
from trainmem.script.protocol import BATCH_ORDER, Plan
from trainmem.script.tracking.passes import data_in
from trainmem.state.values import copied, map_leaves

_MOST_BYTES = 4 * 2**30


class Batches:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.feeding = BATCH_ORDER in plan.repair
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

    def begin(self, layout: Layout, in_step: set[str]) -> None:
        """`in_step` names the generators that agreed before the first batch was drawn.

        What drawing a batch does to them is part of the data's position, so they are fed too.
        """
        found = [entry for entry in layout.found if entry.path in layout.batch]
        self._layout, self._generators = Layout(found, {}, [], batch=layout.batch), in_step

    def fetch(self, original: Any, iterator: Any) -> Any:
        """A loader's next batch. A fed resume ends its epochs where the reference did."""
        if self.on_fresh_loader and not iterator._num_yielded:
            self.on_fresh_loader()
        self._fetches += 1
        end = f"end-{self.passes}-{self._fetches}-{_loader_key(iterator)}" if self.needed else ""
        if self.feeding and iterator._num_yielded and Path(self.plan.repeat or "", end).exists():
            raise StopIteration
        try:
            batch = original(iterator)
        except StopIteration:
            if self.plan.keep_batches and self.passes:
                Path(self.plan.out, end).touch()
            raise
        self.last_dataset = iterator._dataset
        return batch

    def on_pass(self, inputs: Any) -> Any:
        if self._layout is None:
            return inputs
        self.passes, self._fetches = self.passes + 1, 0
        live, name = Live(self._layout, Scope()), f"batch-{self.passes}.pt"
        if self.plan.keep_batches and self._kept < _MOST_BYTES:
            path = store(self.plan.out, name, copied((data_in(inputs), live.read())))
            self._kept += path.stat().st_size
        if not self.feeding or (kept := load(self.plan.repeat, name)) is None:
            return inputs
        data, values = kept
        for key, value in values.items():
            if key.owner in live.variables:
                live.write_variable(key.owner, value)
            elif key.owner in self._generators:
                global_adapters()[key.owner].write(values)
        return swapped(inputs, dict(zip(map(id, data_in(inputs)), data, strict=False)))


def swapped(inputs: Any, replacements: dict[int, Tensor]) -> Any:
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), inputs)


def _loader_key(iterator: Any) -> str:
    """The same for one loader in every run, and most likely not for its validation loader."""
    dataset = iterator._dataset
    mapped = not isinstance(dataset, torch.utils.data.IterableDataset)
    size = len(dataset) if mapped and hasattr(dataset, "__len__") else ""
    return f"{type(dataset).__name__}-{size}"
