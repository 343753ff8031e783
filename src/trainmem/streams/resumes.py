"""Tell the rows that a resumed run went on to log again."""

import numpy as np

REPLACED = "replaced by a resume"


def standing(steps: np.ndarray, *, may_be_reordered: bool) -> np.ndarray:
    """A mask for one run's rows. A count that starts anew is of another epoch or run.

    Where rows may have been put in another order, a resume must go back to a step that came before.
    """
    everything = np.ones(len(steps), dtype=bool)
    restarts = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    if not len(restarts) or np.isnan(steps).any() or (steps[restarts] <= steps[0]).any():
        return everything
    if may_be_reordered and np.isin(restarts, np.unique(steps, return_index=True)[1]).any():
        return everything
    lowest_later = np.full(len(steps), np.inf)
    lowest_later[restarts - 1] = steps[restarts]
    return np.asarray(steps < np.minimum.accumulate(lowest_later[::-1])[::-1])
