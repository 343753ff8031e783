"""Let rows move between recorded updates, where that is shown to be sound."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainmem.measure.tapes.calls import plain_arguments
from trainmem.measure.tapes.replaying.replay import RecordedUpdate
from trainmem.state.checksums import checksum
from trainmem.state.compare import identical
from trainmem.state.ranks import gathered


class UpdateRows(RecordedUpdate):
    """Its entries are the columns of an update's data, each with the rows of all passes."""

    columns: dict[str, list[int]]  # each entry's slots, pass by pass

    def by_slot(self) -> dict[int, Tensor]:
        return {
            slot: part.clone()
            for name, slots in self.columns.items()
            for slot, part in zip(slots, self[name].chunk(len(slots)), strict=True)
        }


def allow_dealing(
    updates: Sequence[RecordedUpdate], loss: Callable[[RecordedUpdate], float]
) -> None:
    """Set `as_rows` if the updates differ only in rows, whose order does not change the loss."""
    columns = _columns(updates)
    if not all(gathered(bool(columns))):
        return
    as_rows = partial(_as_rows, columns)
    rows = as_rows(updates[0])
    size = len(next(iter(rows.values())))
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    permuted = copy.copy(rows)
    permuted.update({name: column[order] for name, column in rows.items()})
    if math.isclose(loss(rows), loss(permuted), rel_tol=1e-3):
        for update in updates:
            update.as_rows = as_rows


def _columns(updates: Sequence[RecordedUpdate]) -> list[list[int]]:
    """The places in an update's data that vary, as one list for each column."""
    if len({_form(update) for update in updates}) > 1:
        return []
    first = updates[0]
    varying = [
        index
        for index, value in enumerate(first["data"])
        if not all(identical(value, update["data"][index]) for update in updates)
    ]
    passes = len(first.passes)
    if not (varying and passes) or len(varying) % passes:
        return []
    width = len(varying) // passes
    columns = [varying[start::width] for start in range(width)]
    shapes = [{first["data"][index].shape for index in column} for column in columns]
    sizes = {shape[:1] for alike in shapes for shape in alike}
    return (
        columns
        if all(len(alike) == 1 for alike in shapes) and len(sizes) == 1 and all(sizes)
        else []
    )


def _form(update: RecordedUpdate) -> str:
    calls = [
        (call.name, plain_arguments(call)) for call in update.tape.calls if call.kind != "setting"
    ]
    return checksum([calls, [list(value.shape) for value in update["data"]]])


def _as_rows(columns: list[list[int]], update: RecordedUpdate) -> RecordedUpdate:
    labels = update.get("labels")
    rows = UpdateRows()
    vars(rows).update(vars(update), columns={})
    for number, places in enumerate(columns):
        column = torch.cat([update["data"][place] for place in places])
        name = "labels" if identical(column, labels) and "labels" not in rows else str(number)
        rows[name] = column
        rows.columns[name] = [update.slots[place] for place in places]
    return rows
