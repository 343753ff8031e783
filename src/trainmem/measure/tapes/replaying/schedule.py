"""Hyperparameters go by position: a branch's third update has the rate of the script's third."""

import warnings
from collections.abc import Sequence
from typing import Any

from trainmem.errors import warn
from trainmem.measure.tapes.recording.cutting import Tape
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.recording.rates import Rates
from trainmem.state.compare import identical
from trainmem.state.in_place import overwritten
from trainmem.state.optimizers import nested

Field = tuple[int, int, str]  # an optimizer, one of its groups, and a field of that


class RecordedSchedule:
    """Sets what the script set, whether by a scheduler or by hand."""

    def __init__(self, optimizers: Sequence[Any], table: list[dict[Field, Any]]) -> None:
        self._optimizers = optimizers
        self._table = table
        self._position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]

    def step(self) -> None:
        self._position += 1
        if self._position == len(self._table) + 1:
            warn(
                f"The script's learning rate is known for {len(self._table)} updates, and a branch "
                "went on at the last of those; capture more updates."
            )
        self.apply()

    def apply(self) -> None:
        for (index, number, name), value in self._row().items():
            group = self._optimizers[index].param_groups[number]
            group[name] = overwritten(group.get(name), value)

    def holds(self) -> bool:
        """Do the optimizers have the values for this position?"""
        return all(
            identical(self._optimizers[index].param_groups[number].get(name), value)
            for (index, number, name), value in self._row().items()
        )

    def _row(self) -> dict[Field, Any]:
        return self._table[min(self._position, len(self._table) - 1)]


def table_of(tapes: Sequence[Tape], rates: Rates) -> list[dict[Field, Any]]:
    """An optimizer that sits out an update has the values of its next step."""
    table: list[dict[Field, Any]] = []
    for tape in reversed(tapes):
        stepped = (field for field in sorted(rates.set_by_script) if field[0] in tape.rates)
        row = {field: tape.rates[field[0]][field[1]][field[2]] for field in stepped}
        table.append({**table[-1], **row} if table else row)
    return table[::-1]


def own_schedulers(
    holdings: Holdings, table: list[dict[Field, Any]], stepped: list[Any]
) -> list[Any]:
    """The script's schedulers, if one step for each update gives its rates. This moves them.

    They go on beyond the recording, and `impact` can restart them.
    """
    layers = {id(layer) for optimizer in stepped for layer in nested(optimizer)}
    schedulers = [
        scheduler
        for scheduler in holdings.schedulers.values()
        if not layers.isdisjoint(map(id, nested(scheduler.optimizer)))
    ]
    inner = {id(member) for outer in schedulers for member in getattr(outer, "_schedulers", ())}
    outermost = [scheduler for scheduler in schedulers if id(scheduler) not in inner]
    recorded = RecordedSchedule(holdings.optimizers, table)
    if not any(table):  # they may be stepped once an epoch
        return []
    for position in range(1, len(table)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for scheduler in outermost:
                    scheduler.step()
        except (TypeError, ValueError):  # it needs a metric, or it is spent
            return []
        recorded.load_state_dict({"position": position})
        if not recorded.holds():
            return []
    return outermost
