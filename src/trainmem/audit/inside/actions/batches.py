"""Repair an order of batches that no variable holds, by feeding the reference's to the resume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmem.audit.inside.actions.loaders import LoaderFacts
from trainmem.launch.events import Loader
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import SnapshotStore
from trainmem.observe.compat.pytorch import dataset_of, has_yielded
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.layout import Layout
from trainmem.observe.discovery.live import Live, global_adapters
from trainmem.observe.tracking.passes import data_in
from trainmem.state.values import copied, swapped

_MOST_BYTES = 4 * 2**30  # kept, on each rank


class BatchFeeder:
    """It may `keep` this run's batches, or feed it those kept in the folder `feed_from`."""

    def __init__(self, process: Process, *, keep: bool = False, feed_from: str = "") -> None:
        self._process = process
        self._keep = keep
        self._feed_from = feed_from
        self.needed = keep or bool(feed_from)
        self.last_dataset: Any = None  # of the loader that yielded last
        self.on_fresh_loader: Callable[[], None] | None = None
        self._loaders = LoaderFacts(process)
        self._passes = 0  # that trained, since the sync point
        self._fetches = 0  # since the last pass
        self._bytes_kept = 0
        self._layout: Layout | None = None
        self._generators: set[str] = set()

    @property
    def _store(self) -> SnapshotStore:
        return self._process.store(self._feed_from) if self._feed_from else self._process.output

    def begin(self, layout: Layout, generators: set[str]) -> None:
        """`generators` are those that agreed before the first batch was drawn.

        What drawing a batch does to them is part of the data's position, so they are fed too.
        """
        entries = [entry for entry in layout.entries if entry.path in layout.batch]
        self._layout = Layout(entries, batch=layout.batch)
        self._generators = generators

    def fetch(self, original: Any, iterator: Any) -> Any:
        """A loader's next batch. A fed resume ends its epochs where the reference did."""
        if self.on_fresh_loader and not has_yielded(iterator):
            with self._process.unobserved():
                self.on_fresh_loader()
            self.on_fresh_loader = None
        self._fetches += 1
        end = f"end-{self._passes}-{self._fetches}-{_loader_key(iterator)}" if self.needed else ""
        if self._feed_from and has_yielded(iterator) and self._store.has(end):
            raise StopIteration
        try:
            batch = self._loaders.fetch(original, iterator)
        except StopIteration:
            if self._keep and self._passes:
                with self._process.unobserved():
                    self._store.put(end, None)
            raise
        self.last_dataset = dataset_of(iterator)
        return batch

    def loader(self) -> Loader | None:
        """The one that gave the last batch."""
        return self._loaders.of(self.last_dataset)

    def on_pass(self, inputs: Any) -> Any:
        if self._layout is None:
            return inputs
        self._passes += 1
        self._fetches = 0
        live = Live(self._layout, Scope())
        name = f"batch-{self._passes}.pt"
        if self._feed_from:
            kept = self._store.get(name)
            return inputs if kept is None else self._feed(live, inputs, *kept)
        if self._bytes_kept < _MOST_BYTES:
            self._bytes_kept += self._store.put(name, (data_in(inputs), live.read()))
        else:
            self._process.channel.note(
                f"Only the first {_MOST_BYTES // 2**30} GiB of batches were kept, so a lost order "
                "of batches cannot be confirmed; compare fewer updates with --steps."
            )
        return inputs

    def _feed(self, live: Live, inputs: Any, data: list[Tensor], values: dict[Any, Any]) -> Any:
        for key, value in values.items():
            if key.owner in live.variables:
                live.write_variable(key.owner, value)
            elif key.owner in self._generators:
                global_adapters()[key.owner].write(values)
        return swapped(inputs, dict(zip(map(id, data_in(inputs)), copied(data), strict=False)))


def _loader_key(iterator: Any) -> str:
    """The same for one loader in every run, and most likely not for its validation loader."""
    dataset = dataset_of(iterator)
    mapped = not isinstance(dataset, torch.utils.data.IterableDataset)
    size = len(dataset) if mapped and hasattr(dataset, "__len__") else ""
    return f"{type(dataset).__name__}-{size}"
