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
    calls: Sequence[tuple[int, RecordedCall]],
    groups: Mapping[int, int],
    needed: Collection[int],
    for_a_loss: Collection[int],
) -> Tallies:
    """Rewrite the calls to look each tally up in the result, which has its value at the start.

    Each call comes with its update. `needed` has the ids of those on which the state depends, and
    `for_a_loss` of those on which a loss does. What the latter read is no tally.
    """
    updates: dict[int, set[int]] = {}  # by a slot's group, those that need it
    for update, call in calls:
        for slot in call.reads if id(call) in needed else ():
            updates.setdefault(groups[slot], set()).add(update)
    tallies = Tallies()
    for _, load in calls:
        first = load.results[0] if load.constant else None
        if not (load.constant and first and len(updates.get(first, ())) > 1):
            continue
        users = [call for _, call in calls if any(groups[slot] == first for slot in call.reads)]
        if any(id(call) in for_a_loss for call in users):
            continue
        held = Held(tallies, f"tally {len(tallies)} at {load.line}")
        tallies[held.key] = load.constant.placed()
        whole = {first}  # its slots, apart from those of its views
        for call in users:
            if first in call.writes:
                call.writes = {STATE}
                whole.update(filter(None, call.results) if call.reads[0] in whole else ())
            _read_from(held, whole, call)
    return tallies


def _read_from(held: Held, slots: Collection[int], call: RecordedCall) -> None:
    def replaced(leaf: Any) -> Any:
        return held if type(leaf) is Slot and leaf.number in slots else leaf

    call.arguments = map_leaves(replaced, call.arguments)
    call.reads = [slot for slot in call.reads if slot not in slots]
