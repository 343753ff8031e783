"""Does the resume repeat or skip rows? From the checksums of two runs' batches."""

from dataclasses import replace

from trainmem.launch.events import Update
from trainmem.launch.runs import BETWEEN_RANKS, Run
from trainmem.state.repeats import BatchMark, RowChange, row_change


def change_of_rows(reference: Run, resumed: Run) -> RowChange | None:
    saved_after = len(reference.early)
    uninterrupted = _marks(reference.early + reference.updates, first=1)
    change = row_change(uninterrupted, _marks(resumed.updates, saved_after + 1), saved_after)
    if change is None or change.rows != "other" or change.repeated or change.shift:
        return change
    if all(update.has_labels for update in reference.updates):
        return change
    # The loader's whole batch stood in for its labels, and augmentation changes that too.
    return replace(change, rows="unclear", skipped=0)


def _marks(updates: list[Update], first: int) -> dict[int, BatchMark]:
    return {
        number: BatchMark(update.batches, update.labels.strip(BETWEEN_RANKS))
        for number, update in enumerate(updates, first)
    }
