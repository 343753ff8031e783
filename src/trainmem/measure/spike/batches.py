"""What is odd about a culprit's data, and in which rows."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.learner.scoring import size_of
from trainmem.measure.spike.courses import Window
from trainmem.measure.spike.names import ODD
from trainmem.state.compare import dtype_name
from trainmem.state.ranks import gathered, is_in_lockstep, rank_and_count
from trainmem.state.values import map_leaves, tensors

_SHOWN = 12  # values of the most unusual row
_MOST_TENSORS = 6
_MOST_ROWS = 256  # each takes a forward pass
_HIGH = 2  # times the highest loss of a row in an ordinary batch


def bad_rows(window: Window, index: int, ordinary: int) -> dict[str, Any] | None:
    """The rows whose own loss stands out, at the window's start. None if rows have none."""
    if (is_in_lockstep() and rank_and_count()[1] > 1) or len(window.updates[index]) > 1:
        return None
    window.loop.load(window.loop.base)
    losses, usual = (_row_losses(window, window.updates[at][0]) for at in (index, ordinary))
    if losses is None or usual is None:
        return None
    rows = np.flatnonzero(~(losses <= _HIGH * np.abs(usual).max()))
    return {"rows": rows.tolist(), "of": len(losses)} if len(rows) else None


def _row_losses(window: Window, batch: Any) -> np.ndarray | None:
    """A batch of copies of one row keeps every shape, and has the loss of that row."""
    is_tape = hasattr(batch, "tape")
    data = batch["data"] if is_tape else batch
    size = size_of(data)
    if size > _MOST_ROWS or (is_tape and len(batch.passes) > 1):
        return None

    def of_row(row: int) -> Any:
        def repeated(leaf: Any) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
            return leaf[[row] * size] if has_rows else leaf

        if not is_tape:
            return map_leaves(repeated, batch)
        update = copy.copy(batch)
        update["data"] = map_leaves(repeated, data)
        return update

    try:
        whole, *losses = window.losses_on(
            of_row(row) if row >= 0 else batch for row in range(-1, size)
        )
    except (LookupError, RuntimeError, ValueError):  # the first axis is not that of rows
        return None
    is_mean = np.isclose(np.mean(losses), whole, rtol=0.25, equal_nan=True)
    return np.array(losses) if is_mean else None


def described_data(updates: Sequence[Sequence[Any]], index: int) -> list[dict[str, Any]]:
    """Its tensors beside those of the other updates, the most unusual first, from any rank."""

    def tensors_of(batches: Sequence[Any]) -> list[Tensor]:
        held = [batch["data"] if hasattr(batch, "tape") else batch for batch in batches]
        return [tensor for tensor in tensors(held) if tensor.numel()]

    others = [tensors_of(batches) for at, batches in enumerate(updates) if at != index]
    described = [
        _described(place, tensor, [other[place] for other in others if place < len(other)])
        for place, tensor in enumerate(tensors_of(updates[index]))
    ]
    of_ranks = gathered(described)
    every = [{**entry, "rank": rank} for rank, some in enumerate(of_ranks) for entry in some]
    # A single number, such as a count of labels, only sums up a tensor that has rows.
    every.sort(
        key=lambda entry: (not (entry["shape"] and entry["unusual"] > ODD), -entry["unusual"])
    )
    return every[:_MOST_TENSORS]


def _figure(tensor: Tensor) -> float:
    """Of numbers, their root mean square. Of tokens or classes, how many are distinct."""
    if tensor.is_floating_point():
        return float(tensor.detach().cpu().double().square().mean().sqrt())
    return float(len(tensor.unique()))


def _described(place: int, tensor: Tensor, others: list[Tensor]) -> dict[str, Any]:
    figure = _figure(tensor)
    usual = float(np.median([_figure(other) for other in others])) if others else figure
    ratio = np.log(max(figure, 1e-30) / max(usual, 1e-30))
    rows = tensor.detach().cpu().reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    sizes = [
        abs(
            np.nan_to_num(_figure(row), nan=np.inf)
            - (usual if tensor.is_floating_point() else rows.shape[1])
        )
        for row in rows
    ]
    row = int(np.argmax(sizes))
    return {
        "tensor": place,
        "dtype": dtype_name(tensor),
        "shape": list(tensor.shape),
        "statistic": "root mean square" if tensor.is_floating_point() else "distinct values",
        "value": figure,
        "usual": usual,
        "unusual": float(np.nan_to_num(abs(ratio), nan=1e3, posinf=1e3)),
        "row": row,
        "begins": rows[row, :_SHOWN].tolist(),
    }
