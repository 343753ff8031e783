"""Cut a recording into tapes, and drop the calls that only log or evaluate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainmem.measure.tapes.calls import RecordedCall, Steady
from trainmem.measure.tapes.recording.attributes import ABSENT
from trainmem.measure.tapes.recording.rates import Fields
from trainmem.measure.tapes.recording.recorder import Segment, TapeRecorder
from trainmem.measure.tapes.recording.slots import STATE
from trainmem.measure.tapes.recording.tallies import hold_tallies
from trainmem.state.values import leaves, map_leaves

_LEAST_STEADY = 6  # distinct values in order; by chance that happens once in 360 times


@dataclass(eq=False)
class Tape:
    """One update. Its `tail` follows the step and uses no data, as an average's update does."""

    update: int
    calls: list[RecordedCall] = field(default_factory=list)
    tail: list[RecordedCall] = field(default_factory=list)
    rates: dict[int, Fields] = field(default_factory=dict)
    skipped: bool = False

    @property
    def marks(self) -> list[RecordedCall]:
        return [call for call in (*self.calls, *self.tail) if call.kind == "mark"]


def ancestors(
    calls: Sequence[RecordedCall],
    groups: Mapping[int, int],
    is_wanted: Callable[[RecordedCall], bool],
) -> list[RecordedCall]:
    """The wanted calls, and those whose results they need, in order."""
    kept, slots, aliased = [], set[int | None](), set[int]()
    for call in reversed(calls):
        needed = not (slots.isdisjoint(call.results) and aliased.isdisjoint(call.writes))
        if needed or is_wanted(call):
            kept.append(call)
            slots.update(call.reads)
            aliased.update(groups[slot] for slot in call.reads if groups[slot] != STATE)
    return kept[::-1]


def cut(recorder: TapeRecorder) -> tuple[list[RecordedCall], list[Tape]]:
    """The calls that end the update before the first tape, and the tapes."""
    segments = [segment for segment in recorder.segments if segment.update is not None]
    groups = recorder.slots.groups
    everything = [call for segment in segments for call in segment.calls]
    kept = set(map(id, ancestors(everything, groups, acts)))
    for_a_loss = set(map(id, ancestors(everything, groups, trains)))
    numbered = [(segment.update or 0, call) for segment in segments for call in segment.calls]
    if tallies := hold_tallies(numbered, groups, kept, for_a_loss):
        recorder.holdings.add_tallies(tallies)
        kept = set(map(id, ancestors(everything, groups, acts)))
    tapes: dict[int, Tape] = {}
    for segment in segments:
        tape = tapes.setdefault(segment.update or 0, Tape(segment.update or 0))
        for call in segment.calls:
            tape.calls += (
                [*settings_before(recorder, segment, call), call] if id(call) in kept else []
            )
        tape.rates = segment.rates | tape.rates
        tape.skipped |= segment.skipped
    opening: list[RecordedCall] = []
    earlier = opening
    for tape in tapes.values():
        start = _start_of_pass(tape.calls, groups)
        earlier += tape.calls[:start]
        earlier = tape.calls = tape.calls[start:]
    for tape in tapes.values():
        _split_off_tail(tape)
    return opening, list(tapes.values())


def acts(call: RecordedCall) -> bool:
    return STATE in call.writes or call.kind not in ("data", "op", "module")


def settings_before(
    recorder: TapeRecorder, segment: Segment, call: RecordedCall
) -> list[RecordedCall]:
    """Each call sets all that the script ever sets, so that tapes can come in any order."""
    if id(call) not in segment.settings:
        return []
    values = segment.settings[id(call)]
    return [
        RecordedCall(
            "setting",
            str(name),
            assign_all,
            (tuple(values.get(place, ABSENT) for place in places), {}),
            call.location,
            in_closure=call.in_closure,
        )
        for name, (places, assign_all) in recorder.attributes.set_by_name().items()
    ]


def _start_of_pass(calls: list[RecordedCall], groups: Mapping[int, int]) -> int:
    """An evaluation may have ended the last update early, before its `zero_grad` or its average."""
    training = set(map(id, ancestors(calls, groups, trains)))
    start = next((index for index, call in enumerate(calls) if id(call) in training), 0)
    later = set(map(id, calls[start:]))
    needed = ancestors(calls, groups, lambda call: id(call) in later)
    start = calls.index(needed[0])
    while start and calls[start - 1].kind == "setting":
        start -= 1
    return start


def trains(call: RecordedCall) -> bool:
    return call.kind in ("backward", "step") or call.in_closure


def _split_off_tail(tape: Tape) -> None:
    steps = [index for index, call in enumerate(tape.calls) if call.kind == "step"]
    end = steps[-1] + 1 if steps else len(tape.calls)
    head, rest = tape.calls[:end], tape.calls[end:]
    of_the_batch = _results(head)
    if any(of_the_batch.intersection(call.reads) for call in rest):
        # As when a queue takes in the batch. Only what follows that can go by position.
        tied = [index for index, call in enumerate(rest) if of_the_batch.intersection(call.reads)]
        end = tied[-1] + 1
        while any(_results(rest[:end]).intersection(call.reads) for call in rest[end:]):
            end += 1
        head, rest = [*head, *rest[:end]], rest[end:]
    tape.calls, tape.tail = head, rest


def _results(calls: Iterable[RecordedCall]) -> set[int]:
    return {slot for call in calls for slot in call.results if slot is not None}


def handed_over(
    opening: list[RecordedCall], tapes: Sequence[Tape]
) -> tuple[RecordedCall, RecordedCall] | None:
    """A call that made a tensor, and the one in a later update that uses it."""
    makers: dict[int | None, RecordedCall] = {}
    for calls in (opening, *([*tape.calls, *tape.tail] for tape in tapes)):
        for call in calls:
            if earlier := next((makers[slot] for slot in call.reads if slot in makers), None):
                return earlier, call
        makers.update((slot, call) for call in calls for slot in call.results)
    return None


def make_steady(tapes: Sequence[Tape]) -> list[RecordedCall]:
    """Let numbers that rise or fall with the updates, as a loss's warm-up does, go by position."""
    alike: dict[tuple[Any, ...], list[RecordedCall]] = defaultdict(list)
    for tape in tapes:
        seen: Counter[tuple[Any, ...]] = Counter()
        for call in tape.calls:
            seen[call.name, call.location] += 1
            alike[call.name, call.location, seen[call.name, call.location]].append(call)
    changed = []
    for calls in (calls for calls in alike.values() if len(calls) == len(tapes)):
        columns = zip(*(leaves(call.arguments) for call in calls), strict=False)
        steady = {
            at: Steady(list(values)) for at, values in enumerate(columns) if _is_steady(values)
        }
        if steady:
            for call in calls:
                _replace_leaves(call, steady)
            changed += calls[:1]
    return changed


def _is_steady(values: Sequence[Any]) -> bool:
    # Whole numbers may be lengths of sorted data. One among floats is a bound, as in min(1, x).
    if not all(isinstance(value, int | float) for value in values):
        return False
    if len({value for value in values if isinstance(value, float)}) < _LEAST_STEADY:
        return False
    changes = np.diff(values)
    return bool((changes >= 0).all() or (changes <= 0).all())


def _replace_leaves(call: RecordedCall, replacements: Mapping[int, Any]) -> None:
    new = (replacements.get(at, leaf) for at, leaf in enumerate(list(leaves(call.arguments))))
    call.arguments = map_leaves(lambda _: next(new), call.arguments)
