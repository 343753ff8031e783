"""The fixed probe: its batches, and what one trial pass shows about the outputs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainmem.errors import InputError, warn
from trainmem.learner.batches import (
    IGNORED_LABEL,
    default_loss,
    default_predict,
    labels_of,
    listed,
    next_token_labels,
    private_copy,
)
from trainmem.learner.learner import Learner
from trainmem.privacy import error_text
from trainmem.state.distances import as_response, float64_device, widened
from trainmem.state.rng import global_generators, preserved, reseed
from trainmem.state.values import map_leaves, tensors

DATASET_BATCH = 256
CACHED_INPUTS = 3 * 2**16  # input values in one forward pass: 64 images of 32×32
SLICE = 2**18  # values that go through a distance at once; a few such arrays fit in the cache


def materialised(probe: Any, what: str = "The probe") -> list[Any]:
    """Draw the probe's batches once. Even an unshuffled loader takes a random number."""
    if isinstance(probe, Dataset) and not isinstance(probe, IterableDataset):
        probe = DataLoader(probe, batch_size=DATASET_BATCH)
    with preserved(global_generators()):
        reseed(global_generators().values(), 0)
        batches = listed(probe, what)
    filled = [
        batch for batch in batches if not any(t.ndim and not len(t) for t in tensors(batch)[:1])
    ]
    if not filled:
        raise InputError(f"{what} is empty: none of its batches has a row.")
    return filled


def check_is_a_batch(learner: Learner, batch: Any) -> None:
    parts = batch if isinstance(batch, tuple | list) else ()
    is_a_row = len(parts) > 1 and isinstance(parts[0], Tensor) and not getattr(parts[1], "ndim", 0)
    if is_a_row and learner.predict is default_predict:
        raise InputError(
            "The probe is a list of rows, and not of batches; pass the Dataset itself, or a "
            "DataLoader over it."
        )


@contextmanager
def explaining_failures(learner: Learner) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        if learner.predict is not default_predict or isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"The model failed on the probe ({error_text(error)}). The probe must be a list of "
            "batches, and a model that takes more than their first tensor needs predict= and loss=."
        ) from error


def cache_sized(learner: Learner, batches: Sequence[Any]) -> Sequence[Any]:
    """Large batches in pieces, whose activations fit a CPU's cache, if that changes no output."""
    cut = [_pieces(batch) for batch in batches]
    two = next((pieces[:2] for pieces in cut if len(pieces) > 2), None)
    if two is None or learner.device.type != "cpu":
        return batches
    joined = type(two[0])(torch.cat(parts) for parts in zip(*two, strict=True))
    trials = [private_copy(batch, learner.device) for batch in (joined, *two)]
    try:
        whole, *apart = (unmasked(learner.predict(learner.model, batch)) for batch in trials)
        torch.testing.assert_close(torch.cat(apart), whole, rtol=1e-4, atol=1e-5)
        losses = [trial_loss(learner, private_copy(b, learner.device)) or 0 for b in (joined, *two)]
    except (AssertionError, RuntimeError, TypeError, ValueError):  # the rows are not independent
        return batches
    is_mean = math.isclose(2 * losses[0], losses[1] + losses[2], rel_tol=1e-4)
    return [piece for pieces in cut for piece in pieces] if is_mean else batches


def _pieces(batch: Any) -> list[Any]:
    parts: Sequence[Any] = batch if type(batch) in (tuple, list) else ()
    lengths = {len(part) if isinstance(part, Tensor) and part.ndim else 0 for part in parts}
    if len(lengths) != 1 or lengths == {0}:
        return [batch]
    rows = max(16, CACHED_INPUTS // max(1, parts[0][0].numel()))
    return [type(batch)(piece) for piece in zip(*(part.split(rows) for part in parts), strict=True)]


def dealt(batches: Sequence[Any], count: int) -> list[list[Any]]:
    """Up to `count` disjoint parts of a probe: whole batches if there are enough, else rows."""
    pieces, rng = [], np.random.default_rng(0)
    for batch in batches:
        sizes = {len(tensor) if tensor.ndim else 0 for tensor in tensors(batch)}
        rows = sizes.pop() if len(sizes) == 1 else 0
        cuts = min(-(-count // len(batches)), rows // 2)
        if cuts < 2:
            pieces.append(batch)
            continue
        for index in map(torch.from_numpy, np.array_split(rng.permutation(rows), cuts)):
            pieces.append(map_leaves(partial(_rows_at, index), batch))
    return [pieces[start::count] for start in range(min(count, len(pieces)))]


def _rows_at(index: Tensor, leaf: Any) -> Any:
    return leaf[index] if isinstance(leaf, Tensor) else leaf


@dataclass(frozen=True)
class Chunk:
    """One batch of the probe. A row is one prediction: an example, or one of its tokens."""

    batch: Any
    shape: tuple[int, ...]  # of the outputs, as (positions, classes)
    kept: Tensor | None  # the positions that the mask keeps
    examples: np.ndarray  # for each row, its example within the batch
    loss: float | None
    labels: Tensor | None  # by row, if the loss is the cross-entropy of the outputs with them
    uncertainty: float = math.nan  # the mean probability outside each row's likeliest class

    @property
    def values(self) -> int:
        return len(self.examples) * self.shape[-1]

    def rows(self, outputs: Tensor, replicas: int) -> Tensor:
        flat = outputs.reshape(replicas, *self.shape)
        return flat if self.kept is None else flat[:, self.kept]


def unmasked(predicted: Any) -> Tensor:
    return predicted[0] if isinstance(predicted, tuple) else predicted


def examine(kind: str, batch: Any, predicted: Any, loss: float | None) -> Chunk:
    """Check one batch's outputs, and note how to turn them into rows."""
    outputs, mask = _outputs_and_mask(predicted)
    check_shape(outputs, batch, kind)
    if outputs.ndim < 2:
        outputs = outputs.reshape(-1, 1)
    if mask is not None and mask.shape != outputs.shape[:-1]:
        raise InputError(
            f"predict gave a mask of shape {tuple(mask.shape)} for outputs of shape "
            f"{tuple(outputs.shape)}; it must have their shape without the classes."
        )
    flat = outputs.reshape(-1, outputs.shape[-1])
    kept = None if mask is None or mask.all() else mask.reshape(-1).nonzero()[:, 0]
    examples = np.repeat(np.arange(len(outputs)), math.prod(outputs.shape[1:-1]))
    rows = flat
    if kept is not None:
        examples, rows = examples[kept.cpu().numpy()], flat[kept]
    _check_values(rows, kind)
    labels = _matching_labels(labels_of(batch), outputs.shape[:-1], kept, rows, kind, loss)
    return Chunk(batch, tuple(flat.shape), kept, examples, loss, labels, _uncertainty(rows, kind))


def trial_loss(learner: Learner, batch: Any) -> float | None:
    """The loss on a probe batch, or None where the batch has no labels that it can use."""
    labels = labels_of(batch)
    # Beside a custom step, cross-entropy is only a guess, and a wrong one for real targets.
    guessed = labels is None or (learner.step and labels.is_floating_point())
    if learner.loss is default_loss and guessed:
        return None
    try:
        return float(learner.loss(learner.model, batch))
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError):
        return None


def row_slices(rows: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut (replicas, rows, classes) into pieces of about `SLICE` values."""
    replicas, count, classes = rows.shape
    size = SLICE if rows.device.type == "cpu" else 64 * SLICE
    down, across = max(1, size // max(1, count * classes)), max(1, size // classes)
    for first in range(0, replicas, down):
        for start in range(0, count, across):
            yield slice(first, first + down), slice(start, start + across)


def cross_entropies(
    outputs: Tensor, kind: str, labels: Tensor, response: Tensor | None = None
) -> Tensor:
    """The sum over the labelled rows, for each replica. `response` is that of the outputs."""
    probabilities = as_response(outputs, kind) if response is None else response
    index = labels.clamp(min=0).expand(probabilities.shape[:-1]).unsqueeze(-1)
    chosen = probabilities.gather(-1, index).squeeze(-1).masked_fill_(labels == IGNORED_LABEL, 1)
    if chosen.dtype != torch.float64 and chosen.min() < torch.finfo(chosen.dtype).tiny:
        wide = widened(outputs)  # a loss above 87 underflows
        return cross_entropies(wide, kind, labels.to(wide.device))
    return -chosen.log_().to(float64_device(chosen.device)).sum(-1, dtype=torch.float64)


def check_together(chunks: Sequence[Chunk]) -> None:
    if not any(chunk.values for chunk in chunks):
        raise InputError("The probe is empty: it has no rows, or its mask keeps none.")
    if len(widths := sorted({chunk.shape[-1] for chunk in chunks})) > 1:
        raise InputError(
            f"The last axis of the outputs has size {widths[0]} for one probe batch and "
            f"{widths[-1]} for another; predict must give the shape (..., classes)."
        )


def _outputs_and_mask(predicted: Any) -> tuple[Tensor, Tensor | None]:
    pair = isinstance(predicted, tuple) and len(predicted) == 2
    outputs, mask = predicted if pair else (predicted, None)
    if not isinstance(outputs, Tensor) or not (mask is None or isinstance(mask, Tensor)):
        raise InputError(
            f"The prediction is a {type(predicted).__name__}; pass a predict= that returns a "
            "tensor of shape (..., classes), or that tensor and a mask."
        )
    if not outputs.is_floating_point():
        raise InputError(
            f"predict gave {outputs.dtype} of shape {tuple(outputs.shape)}; it must give "
            "floating-point outputs of shape (..., classes), not class indices."
        )
    return outputs, mask


def check_shape(outputs: Tensor, batch: Any, kind: str) -> None:
    if kind == "values":
        return
    shape, labels = tuple(outputs.shape), labels_of(batch)
    if outputs.ndim == 1 and len(outputs) > 1:
        raise InputError(
            f"Outputs of shape {shape} could be rows or classes; give them the shape "
            "(..., classes), with unsqueeze(-1) for one logit a row, or declare outputs='values'."
        )
    sizes = {len(tensor) for tensor in tensors(batch) if tensor.ndim}
    transposed = len(shape) == 2 and sizes == {shape[1]} and shape[0] != shape[1] > 1
    channels_first = (
        labels is not None
        and len(shape) > 2
        and labels.shape == (shape[0], *shape[2:]) != shape[:-1]
    )
    if (transposed and labels is not None) or channels_first:
        raise InputError(
            f"Outputs of shape {shape} do not have their classes on the last axis; pass a "
            "predict= that gives the shape (..., classes)."
        )


def is_normalised(rows: Tensor) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(rows.dtype).eps)
    return bool(rows.min() >= 0) and bool(((rows.sum(-1) - 1).abs() < tolerance).all())


def _uncertainty(rows: Tensor, kind: str) -> float:
    if kind == "values" or not rows.numel():
        return math.nan
    some = rows[:: 1 + rows.numel() // SLICE]
    return float(1 - as_response(some, kind).amax(-1).mean())


def _check_values(rows: Tensor, kind: str) -> None:
    if not rows.numel():
        return
    low, high = (float(end) for end in rows.aminmax())
    if math.isnan(high) or high == math.inf:
        return  # a model that has diverged: its repeats are counted as failed
    in_range, single = low >= 0 and high <= 1, rows.shape[-1] == 1
    normalised = in_range and is_normalised(rows)
    if kind == "probabilities" and not (in_range if single else normalised):
        raise InputError(
            "The outputs are declared as probabilities but are not rows in [0, 1] that sum "
            "to 1; use outputs='logits' or 'values'."
        )
    if kind == "logits" and normalised and not single:
        raise InputError(
            "The outputs are probabilities (each row sums to 1) but are read as logits; "
            "return logits, or pass outputs='probabilities' to the Learner."
        )
    if kind == "logits" and in_range and single and len(rows) >= 32 and high - low > 0.5:
        warn("Every logit lies in [0, 1]; after a sigmoid, pass outputs='probabilities'.")


def _matching_labels(
    labels: Tensor | None,
    positions: torch.Size,
    kept: Tensor | None,
    rows: Tensor,
    kind: str,
    loss: float | None,
) -> Tensor | None:
    """Labels with which the outputs give the loss, which saves it a forward pass of its own."""
    usable = labels is not None and labels.dtype == torch.int64 and labels.shape == positions
    if labels is None or loss is None or not usable or kind == "values":
        return None
    for candidate in (labels, next_token_labels(labels))[: min(labels.ndim, 2)]:
        flat = candidate.reshape(-1) if kept is None else candidate.reshape(-1)[kept]
        count = int((flat != IGNORED_LABEL).sum())
        if not count or int(flat.max()) >= max(2, rows.shape[-1]):
            continue
        total = sum(
            float(cross_entropies(rows[part], kind, flat[part]))
            for _, part in row_slices(rows[None])
        )
        if math.isclose(total / count, loss, rel_tol=1e-5):
            return flat
    return None
