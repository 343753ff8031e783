"""The curves that a result keeps: both runs' losses, and the distance between the runs."""

import math
from collections import defaultdict
from typing import Any

from trainmem.audit.outcome import Damage
from trainmem.launch.events import DamageMeasured, Update
from trainmem.launch.runs import Run

_POINTS = 1000  # beyond which a curve is thinned
_BEFORE = 20  # updates before the save
_IN_FULL = 60  # points at the start, where a jump in the loss would be


def losses(reference: Run, resumed: Run, offset: int) -> dict[str, list[Any]] | None:
    uninterrupted = reference.early[-_BEFORE:] + reference.updates
    numbers = [record.step for record in reference.updates]
    right = _by_update([record.step for record in uninterrupted], uninterrupted)
    other = _by_update(numbers, resumed.updates)
    if not right:
        return None
    updates = list(dict.fromkeys(record.step for record in uninterrupted))
    every = math.ceil(len(updates) / _POINTS)
    shown = [update for at, update in enumerate(updates) if at < _IN_FULL or at % every == 0]
    return {
        "update": [offset + update for update in shown],
        "reference": [right.get(update) for update in shown],
        "resumed": [other.get(update) for update in shown],
    }


def _by_update(numbers: list[int], records: list[Update]) -> dict[int, float]:
    """The losses of optimizers that step in turn are added."""
    sums: dict[int, float] = defaultdict(float)
    for number, record in zip(numbers, records, strict=False):
        if record.loss is not None:
            sums[number] += record.loss
    return sums


def damage(reference: Run, resumed: Run, offset: int) -> Damage:
    """Each rank has measured its share of the weights."""
    if not resumed.on_all_ranks(DamageMeasured):
        return Damage()
    ranks = resumed.all(DamageMeasured)
    curves = [{point["index"]: point for point in rank.curve} for rank in ranks]
    curve = [
        {
            "update": offset + reference.updates[index].step,
            **_of_all_ranks([points[index] for points in curves]),
        }
        for index in curves[0]
        if all(index in points for points in curves)
    ]
    return Damage(curve, _of_all_ranks([rank.ordinary for rank in ranks]), ranks[0].metric)


def _of_all_ranks(parts: list[dict[str, Any]]) -> dict[str, Any]:
    shares = [part["weights"] for part in parts]
    weights = None if None in shares else math.hypot(*shares)
    return {"weights": weights, "predictions": parts[0]["predictions"]}
