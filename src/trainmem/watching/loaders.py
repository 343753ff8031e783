"""Follow the DataLoader that feeds training. It never asks the user's sampler or data set."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from trainmem.observe.compat.loaders import InProcess
from trainmem.observe.compat.pytorch import LoaderIterator, dataset_of, progress_of
from trainmem.observe.patches import Patches
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.watching.generators import Generators
from trainmem.watching.moments import LoaderPlace

_FIXED_ORDERS = (DistributedSampler, SequentialSampler)  # the first goes by its epoch alone
_NOTHING = object()
_WHOLE_NUMBERS = frozenset({int, np.int64, np.int32})
_MOST_INDICES = 64  # of one batch
_MOST_AHEAD = 4096  # batches that workers have been asked for


class _Epoch:
    """One pass over a loader. It outlives its iterator, which may hold worker processes."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.yielded = 0
        self.is_over = False
        batches = progress_of(iterator)[1]
        rows = batches.sampler if type(batches) is BatchSampler else batches
        self.has_fixed_order = type(rows) in _FIXED_ORDERS
        self.restarts = self.has_fixed_order or type(rows) is RandomSampler
        self.length = None
        if self.restarts and _has_stock_length(dataset_of(iterator)):
            self.length = len(batches)


class Loaders:
    """`starting_workers` is held open while an iterator starts its worker processes."""

    def __init__(
        self,
        thread: TrainingThread,
        generators: Generators,
        starting_workers: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._thread = thread
        self._generators = generators
        self._starting_workers = starting_workers
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # For each iterator, a checksum of the indices of each batch that it has yet to give.
        self._asked: weakref.WeakKeyDictionary[Any, deque[str]] = weakref.WeakKeyDictionary()
        self._indices = ""  # that of the last batch
        self._fetched_from: _Epoch | None = None
        self._feeding: _Epoch | None = None
        self._batch: Any = _NOTHING
        self._last_yielded = 0
        self.epochs = 0  # that have fed training
        self.keeps_batch = True
        self.was_put_back = False

    def install(self, patches: Patches) -> None:
        patches.around(DataLoader, "_get_iterator", self._start_epoch)
        patches.around(DataLoader, "__len__", self._note_length)
        patches.around(LoaderIterator, "__next__", self._fetch)
        patches.around(LoaderIterator, "_next_index", self._note_indices)
        patches.around(LoaderIterator, "_reset", self._forget_indices)

    def _sees(self) -> bool:
        return self._thread.is_current() and not self._thread.nesting.in_observer

    def _start_epoch(self, original: Any, loader: Any) -> Any:
        """It draws a seed for its workers. Without any, that draw has no effect."""
        if self._sees():
            with self._thread.unobserved():
                self._generators.look()
        with self._starting_workers():
            iterator = original(loader)
        if self._sees():
            with self._thread.unobserved():
                self._generators.look(counts=False)
                self._epochs[iterator] = _Epoch(iterator, loader)
        return iterator

    def _note_length(self, original: Any, loader: Any) -> Any:
        length = original(loader)
        if type(loader).__hash__ is object.__hash__:
            self._lengths[loader] = length
        return length

    def _note_indices(self, original: Any, iterator: Any) -> Any:
        """They tell a batch's rows, however those are augmented."""
        indices = original(iterator)
        if iterator not in self._asked:
            self._asked[iterator] = deque(maxlen=_MOST_AHEAD)
        self._asked[iterator].append(_checksum_of(indices))
        return indices

    def _forget_indices(self, original: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Persistent workers drop what they had been asked for in the last epoch."""
        self._asked.pop(iterator, None)
        return original(iterator, *args, **kwargs)

    def _fetch(self, original: Any, iterator: Any) -> Any:
        epoch = self._epochs.get(iterator)
        if epoch is None:
            return self._next_batch(original, iterator)[0]
        self._batch = _NOTHING  # so that the last one can be freed first
        try:
            batch, self._indices = self._next_batch(original, iterator)
        except StopIteration:
            epoch.is_over = True
            epoch.length = epoch.yielded
            raise
        epoch.yielded = progress_of(iterator)[0]
        epoch.is_over = False  # persistent workers go on with the same iterator
        self._fetched_from = epoch
        if self.keeps_batch:
            self._batch = batch
        return batch

    def _next_batch(self, original: Any, iterator: Any) -> tuple[Any, str]:
        """With the checksum of its indices."""
        try:
            batch = original(iterator)
        finally:  # a script may catch an error of its data set, and go on
            asked = self._asked.get(iterator)
            while asked and len(asked) > 1 and isinstance(iterator, InProcess):
                asked.popleft()  # --keep has fetched those on its way
            indices = asked.popleft() if asked else ""
        return batch, indices

    def on_update(self) -> None:
        """The loader that gave the last batch before an update is the one that feeds training."""
        if self._fetched_from is None:
            return
        yielded = self._fetched_from.yielded
        if self._fetched_from is not self._feeding:
            self._learn_length()
            self._feeding = self._fetched_from
        self.epochs += not self.epochs or yielded < self._last_yielded
        self._last_yielded = yielded

    def _learn_length(self) -> None:
        earlier, later = self._feeding, self._fetched_from
        if earlier and later and earlier.loader() is later.loader() is not None:
            later.length = earlier.yielded  # also where a framework ends each epoch early

    @property
    def feeding_loader(self) -> Any:
        return self._feeding.loader() if self._feeding else None

    @property
    def has_batch(self) -> bool:
        return self._batch is not _NOTHING

    def take_batch(self) -> list[Any]:
        """The last batch, if `keeps_batch` was set, in a list, or an empty list."""
        batch, self._batch = self._batch, _NOTHING
        return [] if batch is _NOTHING else [batch]

    def take_indices(self) -> str:
        """A checksum of the last batch's, or an empty string."""
        indices, self._indices = self._indices, ""
        return indices

    def place(self) -> LoaderPlace | None:
        epoch = self._feeding
        if epoch is None:
            return None
        loader = epoch.loader()
        length = epoch.length
        if length is None and loader is not None and type(loader).__hash__ is object.__hash__:
            length = self._lengths.get(loader)
        left = None if length is None else max(0, length - epoch.yielded)
        left = 0 if epoch.is_over else left
        return LoaderPlace(
            epoch.yielded, left, epoch.restarts, epoch.has_fixed_order, self.was_put_back
        )


def _checksum_of(indices: Any) -> str:
    """Empty unless they are plain whole numbers, whose hash is the same in every process."""
    numbers = indices[:_MOST_INDICES] if type(indices) is list else [indices]
    if not _WHOLE_NUMBERS.issuperset(map(type, numbers)):
        return ""
    return f"{hash(tuple(numbers)) & 0xFFFF_FFFF_FFFF:x}"


def _has_stock_length(dataset: Any) -> bool:
    kinds = (kind for kind in type(dataset).__mro__ if "__len__" in vars(kind))
    module = next((kind.__module__ for kind in kinds), "")
    return module in ("builtins", "numpy", "torch", "torch.utils.data.dataset")
