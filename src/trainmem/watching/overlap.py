"""The updates that a job did before it died, and does again after its resume: a free rerun.

This imports no torch.
"""

from collections.abc import Sequence
from typing import Literal

from trainmem.records.rows import Row
from trainmem.stats.tolerances import LOSS_IN_FLOAT32, LOSS_IN_LESS

Agreement = Literal["same", "rounding", "differs"]
MOST_UPDATES = 1000


class Overlap:
    """`earlier` are the rows that followed the loaded save."""

    def __init__(self, earlier: Sequence[Row], *, is_precise: bool) -> None:
        self._earlier = {row.step: row for row in earlier}
        self._largest_rounding = LOSS_IN_FLOAT32 if is_precise else LOSS_IN_LESS
        losses = [abs(loss) for row in earlier[:20] if (loss := row.columns.get("loss"))]
        self._usual_loss = sum(losses) / max(1, len(losses))  # since a single one may be near 0

    def earlier(self, step: int) -> Row | None:
        return self._earlier.get(step)

    def _gap(self, row: Row) -> float | None:
        """Between the two losses, relative to their size. None if either is missing."""
        earlier = self.earlier(row.step)
        before = earlier.columns.get("loss") if earlier else None
        now = row.columns.get("loss")
        if before is None or now is None:
            return None
        if before == now:
            return 0.0
        return float(abs(before - now) / max(abs(before), abs(now), self._usual_loss))

    def agreement(self, row: Row) -> Agreement | None:
        gap = self._gap(row)
        if gap is None:
            return None
        if not gap:
            return "same"
        return "differs" if gap > self._largest_rounding else "rounding"

    def is_close(self, row: Row) -> bool:
        """So close that the batch is the same one, whatever the precision."""
        gap = self._gap(row)
        return gap is not None and gap <= LOSS_IN_FLOAT32

    def has_same_rate(self, row: Row) -> bool | None:
        earlier = self.earlier(row.step)
        if earlier is None or not (earlier.rates and row.rates):
            return None
        return earlier.rates[0] == row.rates[0]
