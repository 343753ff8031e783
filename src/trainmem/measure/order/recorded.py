"""The rows of recorded updates, dealt anew. A batch is put together only when it is trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainmem.learner.batches import private_copy
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import Phase
from trainmem.measure.order.stream import MOSTLY
from trainmem.measure.tapes.replaying.replay import RecordedUpdate
from trainmem.measure.tapes.replaying.rows import RowLayout, alike_updates, find_layout
from trainmem.state.values import local

_SAME_LOSS = 1e-5  # of it; in types of 16 bits, a sixteenth of their precision


class DealtUpdate:
    """It stands for a batch until `private_copy` moves it to a device."""

    def __init__(self, stream: "RecordedRows", rows: np.ndarray) -> None:
        self._stream, self._rows = stream, rows

    def to(self, device: torch.device) -> Any:
        return private_copy(self._stream.update_of(self._rows), device)


class RecordedRows:
    """Rows are numbered in the script's order. They move between updates of one form."""

    def __init__(self, loop: LoopEngine, span: Sequence[RecordedUpdate]) -> None:
        self._span = span
        # Where in the span each update stands that is trained on.
        self.places = [at for at, update in enumerate(span) if not update.is_held_out]
        self.updates = [span[at] for at in self.places]
        self._layouts = _layouts(loop, self.updates)
        sizes = [layout.size for layout in self._layouts if layout]
        usual = int(np.median(sizes)) if sizes else _guessed_size(self.updates[0])
        self.sizes = np.array([layout.size if layout else usual for layout in self._layouts])
        self.movable = len(sizes) / len(self.updates)  # the share whose rows can part
        self._starts = np.cumsum([0, *self.sizes])
        self.count = int(self._starts[-1])
        # An update whose rows must stay together is a kind of its own.
        owners = [
            id(layout or update) for layout, update in zip(self._layouts, self.updates, strict=True)
        ]
        numbers = {owner: number for number, owner in enumerate(dict.fromkeys(owners))}
        self._kinds = np.array([numbers[owner] for owner in owners])
        self.is_ragged = bool(np.bincount(self._kinds).max() < MOSTLY * len(self.updates))

    def rows_of(self, chosen: np.ndarray) -> np.ndarray:
        """Of the updates that this mask marks."""
        return np.flatnonzero(np.repeat(chosen, self.sizes))

    def dealt(self, order: np.ndarray) -> list[DealtUpdate]:
        """Batches of the rows in this order, as far as their forms allow it."""
        sources = self._source(order)
        by_kind = np.argsort(self._kinds[sources], kind="stable")
        batches, start = [], 0
        while start < len(order):
            places = by_kind[start : start + self.sizes[sources[by_kind[start]]]]
            # One row places the batch. The first of many would put a rare form early.
            batches.append((places[order[places].argmin()], DealtUpdate(self, order[places])))
            start += len(places)
        return [batch for _, batch in sorted(batches, key=lambda pair: pair[0])]

    def phase(self, batches: Sequence[Any]) -> Phase:
        """The span, with these in the places of the updates that are trained on."""
        span = list(self._span)
        for at, batch in zip(self.places, batches, strict=True):
            span[at] = batch
        return Phase(span)

    def update_of(self, rows: np.ndarray) -> RecordedUpdate:
        sources = self._source(rows)
        update, layout = self.updates[sources[0]], self._layouts[sources[0]]
        if layout is None:
            return update
        numbers = (rows - self._starts[sources]).tolist()
        return layout.filled(
            update, [(self.updates[at], row) for at, row in zip(sources, numbers, strict=True)]
        )

    def _source(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, rows, side="right") - 1


def _layouts(loop: LoopEngine, updates: list[RecordedUpdate]) -> list[RowLayout | None]:
    learner, layouts = loop.learner, list[RowLayout | None]([None] * len(updates))
    dtypes = {weight.dtype for weight in loop.stepper.trained} | {learner.autocast or torch.float32}
    tolerance = max(_SAME_LOSS, *(torch.finfo(dtype).eps / 16 for dtype in dtypes))

    def loss(update: RecordedUpdate) -> float:
        return float(learner.loss(learner.model, private_copy(update, loop.device)))

    with loop.probing(loop.base):
        # A last layer that starts at zero gives the same loss for any muddle of the data.
        for weight in map(local, loop.stepper.trained):
            if not weight.any():
                weight.normal_(0, 0.1)
        for indices in alike_updates(updates):
            layout = find_layout([updates[at] for at in indices], loss, tolerance)
            for at in indices:
                layouts[at] = layout
    return layouts


def _guessed_size(update: RecordedUpdate) -> int:
    largest = max(update["data"], key=torch.Tensor.numel, default=torch.empty(()))
    return max(1, len(update.passes)) * (len(largest) if largest.ndim else 1)
