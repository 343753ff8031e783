"""Find the line that draws from a value, or overwrites it, before training goes on."""

import ast
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from types import FrameType

from trainmem.audit.inside.actions.glances import Glances
from trainmem.launch.suspect import Change, Lost, Place, Suspect
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.frames import module_of, shown_line, stack
from trainmem.observe.flow.source import NoSource, body_of, nodes_of
from trainmem.observe.frameworks import is_library

_MOST_SECONDS = 3.0  # spent on this in one run; a loop that skips to its place has any length


@dataclass(frozen=True)
class _Line:
    frame: FrameType
    number: int


class Overwrites:
    """Follows values from line to line. `slow` names the large ones that are worth that."""

    def __init__(self, glances: Glances, slow: Collection[str] = ()) -> None:
        self._glances = {
            name: pair for name, pair in glances.items() if name in slow or not pair[0].is_slow
        }
        self._seen: dict[str, str] = {}  # before the last line
        self._last_line: _Line | None = None  # None if it was a library's
        self._spoilt_by: dict[str, _Line | None] = {}  # by suspect: it was right until this line
        self._changed_by: dict[str, _Line | None] = {}  # and the last line that changed it
        self._seconds = 0.0

    def on_line(self, frame: FrameType) -> None:
        """Before each line, and so after the one before."""
        is_users = not is_library(module_of(frame))
        if self._seconds > _MOST_SECONDS or not (is_users or self._last_line):
            return
        began = time.process_time()
        scope = Scope(suspended={})
        for name, (glance, right) in self._glances.items():
            now = glance.take(scope)
            before = self._seen.get(name, now)
            self._seen[name] = now
            if now != before:
                self._changed_by[name] = self._last_line
                if right in (before, now):
                    self._spoilt_by[name] = None if now == right else self._last_line
        self._last_line = _Line(frame, frame.f_lineno) if is_users else None
        self._seconds += time.process_time() - began

    def last_changes(self) -> dict[str, str]:
        """By suspect, the last of the user's lines that changed it."""
        return {name: _change(line).line for name, line in self._changed_by.items() if line}

    def explained(self, suspect: Suspect, past_merge: bool = False) -> Suspect:
        """With the line that changed it, if one was seen.

        Past the merge line both runs change values, so only the start of a loop is to blame.
        """
        lost = suspect.lost
        if lost and lost.cause == "absent":
            # Whoever goes on to save a generator has to know what would draw from it again.
            line = self._changed_by.get(suspect.name) if suspect.carrier == "rng" else None
            return replace(suspect, lost=replace(lost, change=_change(line))) if line else suspect
        if not (line := self._spoilt_by.get(suspect.name)):
            return suspect
        if past_merge and _place_of(line) != "head of the loop":
            return suspect
        # A count may pass through the right value by chance, and a constant starts with it.
        was_loaded = suspect.form != "count" and not suspect.constant
        if lost is None and was_loaded:
            return replace(suspect, lost=Lost("overwritten", change=_change(line)))
        if lost and lost.cause in ("not set", "changed after the load", "never loaded"):
            return replace(suspect, lost=replace(lost, cause="overwritten", change=_change(line)))
        return suspect


def _change(line: _Line) -> Change:
    return Change(shown_line(line.frame.f_code.co_filename, line.number), _place_of(line))


def _place_of(line: _Line) -> Place:
    """By the loops that its frame is still in, now that training is about to go on."""
    try:
        nodes = list(nodes_of(body_of(line.frame.f_code))) if line.frame in stack() else []
    except NoSource:
        nodes = []
    running = [
        loop
        for loop in nodes
        if isinstance(loop, ast.For | ast.While)
        and _is_within(line.number, loop)
        and _is_within(line.frame.f_lineno, loop)
    ]
    if any(isinstance(loop, ast.For) and line.number < loop.body[0].lineno for loop in running):
        return "head of the loop"
    return "in the loop" if running else "before the loop"


def _is_within(number: int, loop: ast.stmt) -> bool:
    return loop.lineno <= number <= (loop.end_lineno or loop.lineno)
