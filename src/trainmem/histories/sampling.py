"""Rows of a user's Dataset: choosing them, loading them, and knowing them again in a probe."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from trainmem.errors import InputError
from trainmem.state.values import tensors

SCANNED_ROWS = 2048  # of a data set that has to load its rows, when looking for the probe's


class ByteImages(Dataset[tuple[Tensor, Tensor]]):
    """Labelled pixels that stay bytes, a quarter of the memory, until rows are taken from them."""

    def __init__(self, pixels: Tensor, targets: Tensor) -> None:
        self.pixels, self.targets = pixels, targets

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: Any) -> tuple[Tensor, Tensor]:
        return self.pixels[rows].float().div_(255), self.targets[rows]


class Rows:
    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, DataLoader | IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(
                "Ready-made histories need a Dataset with a length and rows by index, not "
                f"{type(dataset).__name__}; for a DataLoader, pass its .dataset."
            )
        self.dataset, self.base, self._index = dataset, dataset, np.arange(len(dataset))
        while type(self.base) is Subset:
            self.base, self._index = self.base.dataset, np.asarray(self.base.indices)[self._index]
        self.in_memory = type(self.base) in (TensorDataset, ByteImages)

    def __len__(self) -> int:
        return len(self._index)

    def row_by_row(self, rows: np.ndarray) -> list[Any]:
        return [self.dataset[int(row)] for row in rows]

    def together(self, rows: np.ndarray) -> list[Tensor]:
        """For data in memory: the batch that collating `row_by_row` would give."""
        index = torch.from_numpy(self._index[rows])
        if type(self.base) is ByteImages:
            return [tensor.contiguous() for tensor in self.base[index]]
        return [tensor.index_select(0, index.to(tensor.device)) for tensor in self.base.tensors]

    @cached_property
    def labels(self) -> np.ndarray:
        if type(self.base) is TensorDataset and len(self.base.tensors) > 1:
            labels = self.base.tensors[1].cpu().numpy()[self._index]
        elif hasattr(self.base, "targets") and not getattr(self.base, "target_transform", None):
            labels = np.asarray(self.base.targets)[self._index]
        else:
            labels = np.asarray([_label(self.dataset[row]) for row in range(len(self))])
        if labels.size != len(self) or (labels.dtype.kind == "f" and (labels % 1).any()):
            raise InputError("match=True needs one class label for each row, as in (x, y) rows.")
        return labels.reshape(-1)

    @cached_property
    def _by_class(self) -> dict[Any, np.ndarray]:
        return {label: np.flatnonzero(self.labels == label) for label in np.unique(self.labels)}

    def choose(self, rng: np.random.Generator, count: int, avoid: np.ndarray) -> np.ndarray:
        if count + len(avoid) > len(self):
            raise InputError(
                f"These histories need {count + len(avoid)} distinct rows, and the data set has "
                f"{len(self)}; lower k or batch_size."
            )
        drawn = rng.choice(len(self), count + len(avoid), replace=False)
        return (
            drawn[np.isin(drawn, avoid, invert=True, kind="table")][:count] if len(avoid) else drawn
        )

    def choose_like(
        self, rng: np.random.Generator, labels: np.ndarray, avoid: np.ndarray
    ) -> np.ndarray:
        """Rows with exactly these labels."""
        free = np.ones(len(self), dtype=bool)
        free[avoid] = False
        chosen = [np.empty(0, dtype=int)]
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
            members = self._by_class.get(label, chosen[0])
            if len(pool := members[free[members]]) < count:
                raise InputError(
                    f"Class {label} has too few rows outside A to match B's classes to A's; "
                    "lower k or batch_size, or pass match=False."
                )
            chosen.append(rng.choice(pool, count, replace=False))
        return np.concatenate(chosen)

    def count_in(self, probe: Sequence[Any]) -> int:
        """How many distinct probe inputs were found among these rows."""
        inputs = [
            batch_input
            for batch in probe
            if (batch_input := _input(batch)) is not None and batch_input.ndim
        ]
        wanted = {key for batch in inputs for key in _row_keys(batch)}
        if self.in_memory:
            blocks = np.array_split(np.arange(len(self)), 1 + len(self) // 4096)
            return len(wanted & {k for rows in blocks for k in _row_keys(self.together(rows)[0])})
        spread = np.unique(np.linspace(0, len(self) - 1, SCANNED_ROWS).astype(int))
        rows = (_input(self.dataset[int(row)]) for row in spread)
        return len(wanted & {_row_keys(row[None])[0] for row in rows if row is not None})


def with_input(row: Any, change: Callable[[Any], Any]) -> Any:
    """Change the x of an (x, y) row, or else the whole row."""
    return [change(row[0]), *row[1:]] if isinstance(row, tuple | list) else change(row)


def _label(row: Any) -> Any:
    if isinstance(row, Mapping):
        return row.get("labels", row.get("label", ()))
    return row[1] if isinstance(row, tuple | list) and len(row) > 1 else ()


def _input(row: Any) -> Tensor | None:
    first = row[0] if isinstance(row, tuple | list) else row
    candidates = [torch.as_tensor(first)] if isinstance(first, np.ndarray) else tensors(first)
    return max(candidates, key=Tensor.numel, default=None)


def _row_keys(batch: Tensor) -> list[int]:
    rows = batch.detach().cpu().reshape(len(batch), -1).float().numpy()
    return [hash(row.tobytes()) for row in rows]
