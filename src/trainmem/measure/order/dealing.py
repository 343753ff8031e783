"""Deal a stream's rows into batches of the same sizes, in another order."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainmem.errors import InputError
from trainmem.learner.batches import IGNORED_LABEL, labels_of
from trainmem.learner.phase import Phase
from trainmem.measure.order.result import SAME_SHAPE, WHOLE_UPDATES
from trainmem.state.checksums import checksum
from trainmem.state.values import as_bytes, leaves, map_leaves

Collate = Callable[[list[Any]], Any]


class Collated(Phase):
    """Batches that a collator made, with the rows that it made them of."""

    rows: list[list[Any]]
    collate: Collate

    @classmethod
    def of(cls, phase: Phase, collate: Collate) -> "Collated":
        """A list is one of rows. Any other batch is whole already, and is taken apart."""
        made = cls(
            [collate(batch) if type(batch) is list else batch for batch in phase], **phase.overrides
        )
        made.rows = [batch if type(batch) is list else _rows_in(batch) for batch in phase]
        made.collate = collate
        return made


def _rows_in(batch: Any) -> list[Any]:
    count = len(next(leaves(batch)))
    return [map_leaves(lambda leaf, row=row: leaf[row], batch) for row in range(count)]  # type: ignore[misc]


class PooledRows:
    """Of batches with one shape."""

    note = ""

    def __init__(self, phase: Phase) -> None:
        self._phase, columns = phase, [list(leaves(batch)) for batch in phase]
        self._sizes = [len(column[0]) for column in columns]
        self._columns = [torch.cat(column) for column in zip(*columns, strict=True)]
        labels = labels_of(self._batch(self._columns))
        classes = labels is not None and labels[0].numel() == 1 and not labels.is_floating_point()
        self.labels = labels.reshape(-1).cpu().numpy() if classes and labels is not None else None

    def __len__(self) -> int:
        return sum(self._sizes)

    def _batch(self, parts: Sequence[Tensor]) -> Any:
        remaining = iter(parts)
        return map_leaves(lambda leaf: next(remaining), self._phase.batches[0])

    def dealt(self, order: np.ndarray) -> Phase:
        columns = [column[torch.from_numpy(order)].split(self._sizes) for column in self._columns]
        return Phase(map(self._batch, zip(*columns, strict=True)), **self._phase.overrides)

    def canonical(self) -> tuple[np.ndarray, int]:
        """An order that depends on the rows' content alone, and a hash of that content."""
        flat = [as_bytes(column).reshape(len(self), -1).cpu() for column in self._columns]
        keys = np.array([zlib.crc32(row) for row in torch.cat(flat, dim=1).numpy()])
        return np.argsort(keys, kind="stable"), hash((np.sort(keys).tobytes(), *self._sizes))


class WholeUpdates:
    """Recorded updates whose rows cannot be moved, so that only their order can change."""

    labels = None
    note = WHOLE_UPDATES

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def dealt(self, order: np.ndarray) -> Phase:
        return Phase([self._phase.batches[index] for index in order], **self._phase.overrides)

    def canonical(self) -> tuple[np.ndarray, int]:
        numbers = [int(update["update"]) for update in self._phase]
        return np.argsort(numbers, kind="stable"), hash(tuple(sorted(numbers)))


class Recollated:
    """Rows of any shape, which a collator makes into batches again."""

    labels = None
    note = ""

    def __init__(self, phase: Collated) -> None:
        self._phase = phase
        self._rows = [row for rows in phase.rows for row in rows]
        self._ends = np.cumsum([len(rows) for rows in phase.rows])

    def dealt(self, order: np.ndarray) -> Phase:
        groups = np.split(order, self._ends[:-1])
        batches = [self._phase.collate([self._rows[index] for index in group]) for group in groups]
        return Phase(batches, **self._phase.overrides)

    def canonical(self) -> tuple[np.ndarray, int]:
        keys = np.array(list(map(checksum, self._rows)))
        return np.argsort(keys, kind="stable"), hash((np.sort(keys).tobytes(), *self._ends))


class ByShape(Recollated):
    """Nothing says how to pad these rows, so each batch takes them from batches of its shape."""

    note = SAME_SHAPE

    def dealt(self, order: np.ndarray) -> Phase:
        groups: dict[Any, list[Any]] = {}
        for row in (self._rows[index] for index in order):
            groups.setdefault(_shapes(row), []).append(row)
        # The batches take their turns in a random order too: that of their first rows.
        places = np.argsort(order)[[0, *self._ends[:-1]]]
        batches = []
        for rows in (self._phase.rows[index] for index in np.argsort(places)):
            pool = groups[_shapes(rows[0])]
            batches.append(self._phase.collate([pool.pop() for _ in rows]))
        return Phase(batches, **self._phase.overrides)


def _shapes(value: Any, first: int = 0) -> tuple[torch.Size, ...]:
    return tuple(leaf.shape[first:] for leaf in leaves(value))


def _stacked(rows: list[Any]) -> Any:
    columns = map(torch.stack, zip(*map(leaves, rows), strict=True))
    return map_leaves(lambda _: next(columns), rows[0])


def _padded(rows: list[Any]) -> Any:
    """The attention mask hides what is added, and the loss ignores it."""

    def column(name: str) -> Tensor:
        values = [row[name] for row in rows]
        if not values[0].ndim:
            return torch.stack(values)
        return pad_sequence(values, True, IGNORED_LABEL if name == "labels" else 0)

    return {name: column(name) for name in rows[0]}


Dealer = PooledRows | WholeUpdates | Recollated


def dealer_for(name: str, phase: Phase) -> Dealer:
    first = phase.batches[0]
    if isinstance(phase, Collated):
        return Recollated(phase)
    if hasattr(first, "as_rows"):
        if not all(update.as_rows for update in phase):
            return WholeUpdates(phase)
        return PooledRows(Phase([update.as_rows(update) for update in phase], **phase.overrides))
    for batch in phase:
        counts = {
            len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else 0 for leaf in leaves(batch)
        }
        if len(counts) != 1 or 0 in counts:
            raise InputError(
                f"The rows of {name!r} cannot be reshuffled; its batches must hold only tensors, "
                "with the rows on the first axis. Or give lists of rows, and pass collate=."
            )
    if len({_shapes(batch, 1) for batch in phase}) == 1:
        return PooledRows(phase)
    is_masked = isinstance(first, Mapping) and "attention_mask" in first
    apart = Collated(phase.batches, **phase.overrides)
    apart.rows = list(map(_rows_in, phase))
    apart.collate = _padded if is_masked else _stacked
    return Recollated(apart) if is_masked else ByShape(apart)
