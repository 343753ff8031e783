"""The held-out loss of a model: on the whole probe, and on disjoint parts of it.

The parts give the probe's sampling error. A scorer is a function of the model alone, so it runs
on the live model and under `vmap` alike.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainmem.errors import InputError
from trainmem.learner.batches import IGNORED_LABEL, private_copy
from trainmem.learner.learner import Learner, OnBatch
from trainmem.learner.probe import Chunk, dealt, unmasked
from trainmem.state.distances import as_response
from trainmem.state.values import tensors
from trainmem.stats.excess import PARTS


class Scorer(ABC):
    parts: int  # 0 if the probe cannot be cut
    changes_nothing = False  # if so, it can read the live model in the middle of a branch

    @abstractmethod
    def __call__(self, model: nn.Module) -> Tensor:
        """The loss on the whole probe, and then on each part."""


class CrossEntropy(Scorer):
    """Where the loss is that of the outputs with labels, one forward pass gives every part."""

    def __init__(self, learner: Learner, chunks: Sequence[Chunk], kind: str) -> None:
        self._predict, self._chunks, self._kind = learner.predict, chunks, kind
        labels: list[Any] = [chunk.labels for chunk in chunks]
        starts = np.cumsum([0, *(chunk.examples[-1] + 1 for chunk in chunks)])
        examples = np.concatenate([c.examples + s for c, s in zip(chunks, starts, strict=False)])
        counted = (torch.cat(labels) != IGNORED_LABEL).cpu().numpy()
        # The tokens of one example are not independent, so they stay in one part.
        distinct, places = np.unique(examples[counted], return_inverse=True)
        self.parts = min(PARTS, len(distinct)) * (len(distinct) > 1)
        weights = np.zeros((len(examples), 1 + self.parts))
        weights[counted, 0] = 1
        if self.parts:
            part = np.random.default_rng(0).permutation(len(distinct))[places] % self.parts
            weights[counted, 1 + part] = 1
        self._weights = torch.from_numpy(weights / weights.sum(0)).split(list(map(len, labels)))
        self._labels = [batch_labels.clamp(min=0)[:, None] for batch_labels in labels]
        self._ignored = [
            mask if (mask := batch_labels == IGNORED_LABEL).any() else None
            for batch_labels in labels
        ]
        self._device = learner.device

    def __call__(self, model: nn.Module) -> Tensor:
        sums = []
        for chunk, labels, ignored, weights in zip(
            self._chunks, self._labels, self._ignored, self._weights, strict=True
        ):
            outputs = unmasked(self._predict(model, private_copy(chunk.batch, self._device)))
            losses = self._by_row(_at_least_single(chunk.rows(outputs, 1)[0]), labels)
            losses = losses if ignored is None else losses.masked_fill(ignored, 0)
            sums.append(losses @ weights.to(losses))
        return sum(sums[1:], sums[0])

    def _by_row(self, rows: Tensor, labels: Tensor) -> Tensor:
        if self._kind != "logits":
            return -as_response(rows, self._kind).gather(-1, labels)[:, 0].log()
        if rows.shape[-1] == 1:
            rows = torch.cat([torch.zeros_like(rows), rows], dim=-1)
        if rows.shape[-1] <= 32:  # with the rows side by side, sums over classes vectorise
            return -rows.T.log_softmax(0).gather(0, labels.T)[0]
        return rows.logsumexp(-1) - rows.gather(-1, labels)[:, 0]


class ByBatch(Scorer):
    """For any `function(model, batch)`. Each batch counts by its size."""

    def __init__(
        self, learner: Learner, function: OnBatch, batches: Sequence[Any], sizes: Sequence[int]
    ) -> None:
        self._function, self._device = function, learner.device
        self._batches, self.parts = list(batches), 0
        self._weights = torch.tensor(sizes, dtype=torch.float64)[:, None] / sum(sizes)

    def __call__(self, model: nn.Module) -> Tensor:
        outputs = [self._function(model, private_copy(b, self._device)) for b in self._batches]
        values = torch.stack([_number(value) for value in outputs])
        return values @ self._weights.to(values)

    def add_parts(self, model: nn.Module) -> None:
        """Cut the probe, unless the function fails on the pieces, as an AUROC may."""
        batches, weights, whole = self._batches, self._weights, float(self(model)[0])
        groups = dealt(batches, PARTS)
        pieces = [piece for group in groups for piece in group]
        sizes = torch.block_diag(
            *(torch.tensor([[size_of(p)] for p in group], dtype=torch.float64) for group in groups)
        )
        self._batches = pieces
        self._weights = torch.cat([sizes.sum(1, True) / sizes.sum(), sizes / sizes.sum(0)], dim=1)
        try:
            row = self(model)
        except (LookupError, RuntimeError, ValueError, ZeroDivisionError):
            row = torch.tensor([math.nan])
        if len(groups) < 2 or not row.isfinite().all():
            self._batches, self._weights = batches, weights
            return
        self.parts = len(groups)
        # Unless it is a mean over rows, as a contrastive loss is not, the whole is read apart.
        if not math.isclose(float(row[0]), whole, rel_tol=1e-6) or not whole:
            self._batches = [*batches, *pieces]
            self._weights = torch.block_diag(weights, sizes / sizes.sum(0))


def size_of(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors(batch) if tensor.ndim), 1)


def _number(value: Any) -> Tensor:
    if isinstance(value, int | float | np.number):
        return torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"metric must return one number for a batch, not {got}.")
    return _at_least_single(value.reshape(()))


def _at_least_single(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


@contextmanager
def evaluating(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Eval mode, after which each module has its own mode again."""
    roots = list(roots)
    modes = [(module, module.training) for root in roots for module in root.modules()]
    for root in roots:
        root.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            vars(module)["training"] = mode


def scores(readings: Sequence[Tensor]) -> np.ndarray:
    """As (replica, scorer, whole and parts), with NaN for absent parts and what is not finite."""
    table = np.full((len(readings[0]), len(readings), 1 + PARTS), np.nan)
    for index, values in enumerate(readings):
        table[:, index, : values.shape[-1]] = values.cpu().numpy()
    return np.where(np.isfinite(table), table, np.nan)
