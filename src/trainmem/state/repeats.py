"""Does a resume repeat or skip rows, and how many? This imports no torch.

Other dropout masks are one thing, and training again on 48 batches is another.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmem.report.text import counted

# "unclear": the batches differ, and nothing shows whether by their rows or by their preparation.
Rows = Literal["same", "prepared differently", "other", "unclear"]
_MOST_ALIGNED = 16  # of the resume's first batches, by which its place is sought


class BatchMark(NamedTuple):
    """Checksums of one update's batch on one rank. Either is empty if it is not known."""

    content: str  # of what the model is given
    identity: str = ""  # of what no augmentation changes: the rows' indices, or their labels


Marks = Mapping[int, BatchMark]  # by update; any may be missing


@dataclass(frozen=True)
class RowChange:
    rows: Rows
    batches: int  # that both runs show for the same update
    repeated: int = 0  # of those, the resume's that were trained on before the save
    skipped: int = 0  # of those, the uninterrupted run's that the resume never draws
    # The resume goes on this many batches after its place, or before it if negative.
    shift: int | None = None

    def sentence(self) -> str:
        if self.shift:
            batches = counted(abs(self.shift), "batch")
            if self.shift > 0:
                return f"It skips {batches}."
            return f"It repeats {batches}, on which it has already trained."
        compared = counted(self.batches, "compared batch")
        if self.rows == "same":
            return f"No rows are repeated or skipped in {compared}."
        if self.rows == "prepared differently":
            return f"It draws the same rows in {compared}, but prepares them differently."
        if self.rows == "unclear":
            return "Its batches differ: it draws other rows, or prepares the same ones differently."
        if self.repeated:
            return f"Of {compared}, it repeats {self.repeated:,} and skips {self.skipped:,}."
        return f"It draws other rows in {self.skipped:,} of {compared}, and repeats no whole batch."


def row_change(uninterrupted: Marks, resumed: Marks, saved_after: int) -> RowChange | None:
    """`uninterrupted` has updates from before the save too. None if the two share no update."""
    contents = _Sequences.of(uninterrupted, resumed, "content")
    identities = _Sequences.of(uninterrupted, resumed, "identity")
    if contents.shared and contents.agree:
        return RowChange("same", len(contents.shared))
    # Labels that never change, as in data sorted by class, tell no rows apart.
    if identities.shared and identities.vary:
        if not identities.agree:
            return identities.change(saved_after)
        rows: Rows = "prepared differently" if contents.shared else "same"
        return RowChange(rows, len(identities.shared))
    if not contents.shared:
        return None
    change = contents.change(saved_after)
    has_moved_a_batch = not set(contents.right.values()).isdisjoint(contents.misplaced)
    return change if has_moved_a_batch else RowChange("unclear", change.batches)


def replayed(before: Marks, resumed: Marks, saved_after: int) -> RowChange | None:
    """For a run that ended at its save: does the resume go back to batches from before it?

    A fixed order does so rightly, at an epoch's end. So it is None if `before` repeats itself.
    """
    for part in ("content", "identity"):
        sequences = _Sequences.of(before, resumed, part)
        is_fresh = len(set(sequences.right.values())) == len(sequences.right) > 1
        if is_fresh and sequences.drawn and (change := sequences.change(saved_after)).shift:
            return change
    return None


@dataclass(frozen=True)
class _Sequences:
    """One kind of checksum of both runs, by update."""

    right: dict[int, str]
    drawn: dict[int, str]
    shared: list[int]

    @classmethod
    def of(cls, uninterrupted: Marks, resumed: Marks, part: str) -> "_Sequences":
        right, drawn = (
            {update: getattr(mark, part) for update, mark in marks.items() if getattr(mark, part)}
            for marks in (uninterrupted, resumed)
        )
        return cls(right, drawn, sorted(right.keys() & drawn.keys()))

    @property
    def misplaced(self) -> list[str]:
        """The resume's, where they differ."""
        return [self.drawn[step] for step in self.shared if self.drawn[step] != self.right[step]]

    @property
    def agree(self) -> bool:
        return not self.misplaced

    @property
    def vary(self) -> bool:
        return len({*self.right.values(), *self.drawn.values()}) > 1

    def change(self, saved_after: int) -> RowChange:
        before = {mark for update, mark in self.right.items() if update <= saved_after}
        drawn = set(self.drawn.values())
        return RowChange(
            "other",
            len(self.shared),
            repeated=sum(mark in before for mark in self.misplaced),
            skipped=sum(self.right[update] not in drawn for update in self.shared),
            shift=self._shift(saved_after),
        )

    def _shift(self, saved_after: int) -> int | None:
        """By which the resume's first batches line up with the uninterrupted run's."""
        first = sorted(self.drawn)[:_MOST_ALIGNED]
        places = (update for update, mark in self.right.items() if mark == self.drawn[first[0]])
        shifts = []
        for shift in (place - first[0] for place in places):
            known = [update for update in first if update + shift in self.right]
            # One batch of a few labels may be met again by chance.
            is_enough = len(known) >= min(2, len(first))
            if is_enough and all(self.drawn[step] == self.right[step + shift] for step in known):
                shifts.append(shift)
        if not shifts or 0 in shifts:
            return None
        # In a fixed order each epoch lines up. From its first batch, the epoch has begun again.
        if -saved_after in shifts:
            return max(shift for shift in shifts if shift < 0)
        return min(shifts, key=abs)
