"""Label some live values, and follow them from the running line to the end of the script."""

from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from trainmem.observe.discovery.access_paths import AccessPath
from trainmem.observe.discovery.live import Live
from trainmem.observe.flow.future import Future, Mark
from trainmem.observe.places import Reach

__all__ = ["Mark", "Uses", "follow"]


@dataclass
class Uses:
    reach: Reach | None
    is_saved: bool
    changes: bool
    is_overwritten: bool
    is_looked_up: bool
    is_only_filled: bool
    stored_at: set[int] = field(default_factory=set)
    files: set[str] = field(default_factory=set)


def follow(
    live: Live,
    marks: list[Mark],
    moving: list[AccessPath],
    *,
    loader: Any = None,
    outermost: FrameType | None = None,
    seconds: float = 15,
    labelled: bool = True,
) -> dict[str, Uses]:
    future = Future(live, moving, loader, outermost)
    future.flow._deadline += seconds - 15
    for mark in marks if labelled else ():
        future.mark(mark)
    flow = future.follow()
    return {
        mark.label: Uses(
            flow.reached.get(mark.label),
            mark.label in flow.saved,
            mark.label in flow.moved_by_a_save | flow.changed_in_place,
            mark.label in flow.overwritten,
            mark.label in flow.looked_up,
            mark.label in flow.filled - flow.updated,
            future.lines_that_change(mark.access_paths),
            flow.files,
        )
        for mark in marks
    }
