"""Check a long recording beyond its first updates, and say how far it holds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trainmem.measure.tapes.calls import RecordedCall
from trainmem.measure.tapes.proving.rerun import RerunCourse, sampled_checksums
from trainmem.measure.tapes.recording.cutting import Tape
from trainmem.measure.tapes.recording.holdings import Holdings
from trainmem.measure.tapes.replaying.replay import TapeReplay
from trainmem.state.ranks import gathered


class LeftTheCourse(BaseException):
    """It is no Exception, so that an engine does not take it for a branch's divergence."""

    def __init__(self, last_sound: int) -> None:
        self.last_sound = last_sound  # the last update after which the two were seen to agree


@contextmanager
def following_the_script(
    replay: TapeReplay, holdings: Holdings, script: RerunCourse, last_sound: int
) -> Iterator[None]:
    """While the updates are played as the script made them, compare each later mark with its."""

    def after(call: RecordedCall, result: Any) -> None:
        nonlocal last_sound
        if call in script.later_marks:
            update, expected = script.later_marks[call]
            if not all(gathered(sampled_checksums(holdings, expected) == expected)):
                raise LeftTheCourse(last_sound)
            last_sound = update

    replay.after = after
    try:
        with replay.drawing_as_the_script():
            yield
    finally:
        replay.after = None


def forms_of(tapes: Sequence[Tape]) -> set[tuple[str, str]]:
    calls = (call for tape in tapes for call in (*tape.calls, *tape.tail))
    return {(call.name, call.line) for call in calls if call.kind not in ("mark", "setting")}


def longest_prefix(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """The largest count for which it holds. It does for `least`."""
    if holds(most):
        return most
    while most - least > 1:
        middle = (least + most) // 2
        least, most = (middle, most) if holds(middle) else (least, middle)
    return least
