"""Batches are opaque. This is the little that the defaults need to know about them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainmem.errors import MAX_BATCHES, InputError
from trainmem.state.values import map_leaves

IGNORED_LABEL = -100
_ONE_BATCH = (Tensor, Mapping)


def listed(batches: Any, what: str) -> list[Any]:
    """Run through `batches` once, and refuse what cannot be a list of batches."""
    if isinstance(batches, _ONE_BATCH) or _is_one_pair(batches):
        raise InputError(f"{what} is a single batch; pass a list of batches, as in [batch].")
    if not isinstance(batches, Iterable):
        raise InputError(f"{what} must be a list of batches, not {type(batches).__name__}.")
    taken = list(islice(batches, MAX_BATCHES + 1))
    if len(taken) > MAX_BATCHES:
        raise InputError(f"{what} has over {MAX_BATCHES:,} batches; cut an endless loader short.")
    if not taken and isinstance(batches, Iterator):
        raise InputError(f"{what} is empty: it is a one-shot iterator that ran dry; pass a list.")
    if not taken:
        raise InputError(f"{what} is empty; give it at least one batch.")
    return taken


def _is_one_pair(batches: Any) -> bool:
    if not (isinstance(batches, tuple | list) and len(batches) == 2):
        return False
    x, y = batches
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return False
    return x.ndim > y.ndim > 0 and len(x) == len(y)


def private_copy(batch: Any, device: torch.device) -> Any:
    """The batch on `device`, copied because branches share it and user code may edit it."""

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, copy=True)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(moved, batch)


def labels_of(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        labels = batch.get("labels")
    else:
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    return labels if isinstance(labels, Tensor) else None


def next_token_labels(labels: Tensor) -> Tensor:
    """Labels lined up with a causal language model's logits."""
    return functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


def default_predict(model: nn.Module, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return _logits(model(batch[0] if isinstance(batch, tuple | list) else batch))
    seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    # An encoder-decoder makes its decoder's input from the labels; for others they only cost time.
    logits = _logits(model(**{k: v for k, v in batch.items() if seq2seq or k != "labels"}))
    if seq2seq and "labels" in batch:
        mask = batch["labels"] != IGNORED_LABEL
    else:
        mask = batch.get("decoder_attention_mask" if seq2seq else "attention_mask")
    per_token = mask is not None and isinstance(logits, Tensor) and mask.shape == logits.shape[:-1]
    return (logits, mask) if per_token else logits


def _logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else output


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        output = model(**batch)
        if not isinstance(output, Mapping) or output.get("loss") is None:
            raise InputError(
                "The model gave no loss for a dict batch; add 'labels', or pass loss=."
            )
        return output["loss"]
    if (labels := labels_of(batch)) is None:
        raise InputError("The default loss needs (x, y) or dict batches; pass loss= for others.")
    logits = _logits(model(batch[0]))
    if logits.shape[-1] == 1 or logits.ndim == 1:
        targets = labels.to(logits.dtype).reshape(logits.shape)
        return functional.binary_cross_entropy_with_logits(logits, targets)
    if labels.shape not in (logits.shape, logits.shape[:-1]) or (
        labels.is_floating_point() and labels.shape != logits.shape
    ):
        raise InputError(
            f"The default loss is a cross-entropy, which cannot take {labels.dtype} labels of "
            f"shape {tuple(labels.shape)} for outputs of shape {tuple(logits.shape)}; pass loss=."
        )
    if logits.ndim > 2:
        logits, labels = logits.flatten(0, -2), labels.flatten(0, logits.ndim - 2)
    return functional.cross_entropy(logits, labels)
