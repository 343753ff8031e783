"""Let rows move between recorded updates, where that is shown to be sound."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor

from trainmem.learner.batches import IGNORED_LABEL
from trainmem.measure.tapes.calls import plain_arguments
from trainmem.measure.tapes.replaying.replay import RecordedUpdate
from trainmem.state.checksums import checksum
from trainmem.state.compare import identical
from trainmem.state.ranks import gathered

Loss = Callable[[RecordedUpdate], float]
_MOST_TRIED = 24  # layouts of one form of update
_EXACT = 1e-6  # of the loss: what summing its terms in another order may do


class Column(NamedTuple):
    """One tensor of each pass, and where its rows lie."""

    places: list[int]  # in an update's data, pass by pass
    axis: int = 0
    before: int = 1  # of an axis that was flattened from (before, rows, after)


class Count(NamedTuple):
    """A number in the data that counts a column's labels, as a Trainer's loss is divided by."""

    place: int
    column: list[int]
    first: int  # 1 if the labels are shifted, so that each row's first is not counted

    def of(self, data: Sequence[Tensor]) -> Tensor:
        kept = [(data[place][..., self.first :] != IGNORED_LABEL).sum() for place in self.column]
        return torch.stack(kept).sum().to(data[self.place])


@dataclass(frozen=True)
class RowLayout:
    """Where the rows are in the data of updates of one form."""

    per_pass: int
    columns: list[Column]
    counts: list[Count]

    @property
    def size(self) -> int:
        """The rows of one update."""
        return self.per_pass * len(self.columns[0].places)

    def filled(
        self, update: RecordedUpdate, rows: Sequence[tuple[RecordedUpdate, int]]
    ) -> RecordedUpdate:
        """The update with other rows, each given by its own update and its number there."""
        data = list(update["data"])
        for column in self.columns:
            values = [self._row(source, column, number) for source, number in rows]
            for place, part in zip(
                column.places, torch.stack(values).split(self.per_pass), strict=True
            ):
                data[place] = torch.empty_like(data[place])
                self._rows_first(data[place], column).copy_(part)
        for count in self.counts:
            data[count.place] = count.of(data)
        dealt = copy.copy(update)
        dealt.pop("labels", None)
        dealt["data"] = data
        return dealt

    def _row(self, update: RecordedUpdate, column: Column, number: int) -> Tensor:
        value = update["data"][column.places[number // self.per_pass]]
        if value.shape[column.axis] == self.per_pass:
            return value.select(column.axis, number % self.per_pass)
        return self._rows_first(value, column)[number % self.per_pass]

    def _rows_first(self, value: Tensor, column: Column) -> Tensor:
        """A view of it."""
        if value.shape[column.axis] == self.per_pass:
            return value.movedim(column.axis, 0)
        split = value.unflatten(column.axis, (column.before, self.per_pass, -1))
        return split.movedim(column.axis + 1, 0)


class UpdateRows(RecordedUpdate):
    """Its entries are the columns of an update's data, each with the rows of all passes."""

    columns: dict[str, list[int]]  # each entry's slots, pass by pass

    def by_slot(self) -> dict[int, Tensor]:
        return {
            slot: part.clone()
            for name, slots in self.columns.items()
            for slot, part in zip(slots, self[name].chunk(len(slots)), strict=True)
        }


def allow_dealing(updates: Sequence[RecordedUpdate], loss: Loss) -> None:
    """Set `as_rows` if the updates are batches of one shape, with their rows on the first axis."""
    columns = _plain_columns(updates)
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


def alike_updates(updates: Sequence[RecordedUpdate]) -> list[list[int]]:
    """Their indices, in groups that make the same calls on data of the same shapes."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, forms in enumerate(zip(*gathered(list(map(_form, updates))), strict=True)):
        groups.setdefault(forms, []).append(index)
    return list(groups.values())


def find_layout(alike: Sequence[RecordedUpdate], loss: Loss, tolerance: float) -> RowLayout | None:
    """Rows are what can change places without changing the loss, beyond this share of it."""
    layouts = list(islice(_possible_layouts(alike), _MOST_TRIED))
    sizes = [layout.size for layout in layouts]
    if not layouts or any(of_rank != sizes for of_rank in gathered(sizes)):
        return None
    trials = [(update, loss(update)) for update in alike[:: max(3, -(-len(alike) // 3))]]
    gaps = []
    for layout in layouts:
        gaps.append(max(_gap(loss(_permuted(layout, update)), true) for update, true in trials))
        if gaps[-1] <= _EXACT:
            break
    return layouts[gaps.index(min(gaps))] if min(gaps) <= tolerance else None


def _gap(loss: float, true: float) -> float:
    gap = abs(loss - true) / max(abs(true), 1e-30)
    return gap if math.isfinite(gap) else math.inf


def _permuted(layout: RowLayout, update: RecordedUpdate) -> RecordedUpdate:
    """Every row moves, but within its pass, since each pass may take a mean of its own."""
    cycle = torch.randperm(layout.per_pass, generator=torch.Generator().manual_seed(0))
    order = cycle.roll(1)[cycle.argsort()].tolist()
    starts = range(0, layout.size, layout.per_pass)
    return layout.filled(update, [(update, start + row) for start in starts for row in order])


def _possible_layouts(alike: Sequence[RecordedUpdate]) -> Iterator[RowLayout]:
    """The likeliest first."""
    data, varying = alike[0]["data"], _varying(alike)
    columns = _columns(alike[0], [place for place in varying if data[place].ndim])
    counts = [_as_count(alike, place, columns) for place in varying if not data[place].ndim]
    if not columns or None in counts:
        return
    shapes = [data[places[0]].shape for places in columns]
    by_axis = sorted((axis, size) for shape in shapes for axis, size in enumerate(shape) if size)
    for rows in dict.fromkeys(size for _, size in by_axis):
        for chosen in product(*map(partial(_possible_columns, rows), columns, shapes)):
            yield RowLayout(rows, list(chosen), list(filter(None, counts)))


def _possible_columns(rows: int, places: list[int], shape: torch.Size) -> list[Column]:
    if rows in shape:
        return [Column(places, axis) for axis, size in enumerate(shape) if size == rows]
    if not shape[0] or shape[0] % rows or (rows == 1 and len(shape) > 1):
        return []
    return [Column(places), Column(places, before=shape[0] // rows)]  # as after `view(-1)`


def _as_count(
    alike: Sequence[RecordedUpdate], place: int, columns: list[list[int]]
) -> Count | None:
    for column, first in product(columns, (0, 1)):
        count = Count(place, column, first)
        if all(count.of(update["data"]) == update["data"][place] for update in alike):
            return count
    return None


def _varying(alike: Sequence[RecordedUpdate]) -> list[int]:
    """The places in an update's data."""
    return [
        place
        for place, value in enumerate(alike[0]["data"])
        if not all(identical(value, update["data"][place]) for update in alike)
    ]


def _columns(update: RecordedUpdate, places: list[int]) -> list[list[int]]:
    """The places, as one list for each tensor that every pass has in the same shape."""
    passes = len(update.passes)
    if not passes or len(places) % passes:
        return []
    width = len(places) // passes
    columns = [places[start::width] for start in range(width)]
    shapes = [{update["data"][place].shape for place in column} for column in columns]
    return columns if all(len(of_column) == 1 for of_column in shapes) else []


def _plain_columns(updates: Sequence[RecordedUpdate]) -> list[list[int]]:
    if len({_form(update) for update in updates}) > 1:
        return []
    columns = _columns(updates[0], _varying(updates))
    sizes = {updates[0]["data"][column[0]].shape[:1] for column in columns}
    return columns if len(sizes) == 1 and all(sizes) else []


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
