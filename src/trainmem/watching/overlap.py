"""The updates that a job did before it died, and does again after its resume: a free rerun.

This imports no torch.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Literal

from trainmem.records.rows import Row
from trainmem.state.repeats import BatchMark, Marks, RowChange, replayed, row_change
from trainmem.stats.tolerances import LOSS_IN_FLOAT32, LOSS_IN_LESS, LOSS_IN_SCATTER
from trainmem.watching.moments import ROW_INDICES

Agreement = Literal["same", "rounding", "differs"]
MOST_UPDATES = 1000
_GRAVEST_FIRST = ("other", "prepared differently", "unclear", "same")


class Overlap:
    """`earlier` are the rows that followed the loaded save. `history` reads some before it."""

    def __init__(
        self,
        earlier: Sequence[Row],
        *,
        is_precise: bool,
        saved_after: int,
        history: Callable[[], Iterable[Row]] = list,
    ) -> None:
        self._earlier = {row.step: row for row in earlier}
        self._largest_rounding = LOSS_IN_FLOAT32 if is_precise else LOSS_IN_LESS
        losses = [abs(loss) for row in earlier[:20] if (loss := row.loss)]
        self._usual_loss = sum(losses) / max(1, len(losses))  # since a single one may be near 0
        self.certain_gap = self._largest_rounding  # beyond which a loss alone may end a job
        if not is_precise and len(losses) > 1:
            scatter = fmean(abs(first - second) for first, second in pairwise(losses))
            self.certain_gap = max(LOSS_IN_LESS, LOSS_IN_SCATTER * scatter / self._usual_loss)
        self._saved_after = saved_after
        self._read_history = history

    def earlier(self, step: int) -> Row | None:
        return self._earlier.get(step)

    def goes_beyond(self, step: int) -> bool:
        return step < next(reversed(self._earlier), 0)

    def gap(self, row: Row) -> float | None:
        """Between the two losses, relative to their size. None if either is missing."""
        earlier = self.earlier(row.step)
        before = earlier.loss if earlier else None
        now = row.loss
        if before is None or now is None:
            return None
        if before == now:
            return 0.0
        return float(abs(before - now) / max(abs(before), abs(now), self._usual_loss))

    def agreement(self, row: Row) -> Agreement | None:
        gap = self.gap(row)
        if gap is None:
            return None
        if not gap:
            return "same"
        return "differs" if gap > self._largest_rounding else "rounding"

    def is_far(self, row: Row) -> bool:
        return (self.gap(row) or 0) > self.certain_gap

    def is_close(self, row: Row) -> bool:
        """So close that the batch is the same one, whatever the precision."""
        gap = self.gap(row)
        return gap is not None and gap <= LOSS_IN_FLOAT32

    def has_same_rate(self, row: Row) -> bool | None:
        earlier = self.earlier(row.step)
        if earlier is None or not (earlier.rates and row.rates):
            return None
        return earlier.rates[0] == row.rates[0]

    @cached_property
    def _history(self) -> list[Row]:
        return list(self._read_history())

    def rows_of(self, resumed: Sequence[Row], *, has_fixed_order: bool = False) -> RowChange | None:
        """Do these updates repeat or skip rows? The gravest answer of any part of their batches."""
        sources = {source for row in resumed for source in row.batch}
        changes = []
        for source in sorted(sources - {ROW_INDICES} or sources):
            drawn = _marks(resumed, source)
            right = _marks(self._earlier.values(), source)
            change = row_change(right, drawn, self._saved_after)
            if change is None and not has_fixed_order:
                change = replayed(_marks(self._history, source), drawn, self._saved_after)
            elif change and change.rows != "same":  # only this is worth reading the history
                right = {**_marks(self._history, source), **right}
                change = row_change(right, drawn, self._saved_after)
            if change:
                changes.append(change)
        return min(changes, key=_gravity, default=None)


def _gravity(change: RowChange) -> tuple[int, bool]:
    return _GRAVEST_FIRST.index(change.rows), change.shift is None


def _marks(rows: Iterable[Row], source: str) -> Marks:
    marks = {}
    for row in rows:
        content = "" if source == ROW_INDICES else row.batch.get(source, "")
        marks[row.step] = BatchMark(content, row.batch.get(ROW_INDICES, ""))
    return marks
