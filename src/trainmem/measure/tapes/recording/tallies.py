"""Make state of a tensor that a script adds to in each update, and only acts on between them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from trainmem.measure.tapes.calls import Held, RecordedCall, Slot
from trainmem.measure.tapes.recording.slots import STATE
from trainmem.state.values import map_leaves


class Tallies(dict[str, Tensor]):
    def state_dict(self) -> dict[str, Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.update(state)


def hold_tallies(
    by_update: Sequence[list[RecordedCall]],
    groups: Mapping[int, int],
    for_a_loss: Collection[int],
) -> Tallies:
    """Rewrite the calls to look each tally up in the result, which has its value at the start.

    `for_a_loss` has the ids of the calls that a loss needs. What those read is not touched.
    """
    holder, calls = Tallies(), [call for some in by_update for call in some]
    updates: dict[int, set[int]] = {}  # by a slot's group, those that use it
    for index, some in enumerate(by_update):
        for slot in (slot for call in some for slot in call.reads):
            updates.setdefault(groups[slot], set()).add(index)
    for load in calls:
        first = load.results[0] if load.constant else None
        if not (load.constant and first and len(updates.get(first, ())) > 1):
            continue
        users = [call for call in calls if any(groups[slot] == first for slot in call.reads)]
        writers = [call for call in users if first in call.writes]
        slots = {first, *(slot for call in writers for slot in call.results if slot)}
        has_views = any(groups[s] == first and s not in slots for c in users for s in c.reads)
        if has_views or any(id(call) in for_a_loss for call in users):
            continue
        held = Held(holder, f"tally {len(holder)} at {load.line}")
        holder[held.key] = load.constant.placed()
        for some in by_update:
            some[:] = [call for call in some if call is not load]
        for call in users:
            _read_from(held, slots, call)
        for call in writers:
            call.writes = {STATE}
    return holder


def _read_from(held: Held, slots: Collection[int], call: RecordedCall) -> None:
    def replaced(leaf: Any) -> Any:
        return held if type(leaf) is Slot and leaf.number in slots else leaf

    call.arguments = map_leaves(replaced, call.arguments)
    call.reads = [slot for slot in call.reads if slot not in slots]
