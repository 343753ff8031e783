"""Follows the lines of the training loop between a save, or a load, and the next forward pass.

From some line on, the reference and the resume take the same way to that pass. There their
states must be equal, and no batch has been drawn on one side only: it is the place for a repair.
"""

import dis
import functools
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from trainmem.script.discovery.access_paths import function_of, module_of, stack

_KEPT = 2000  # lines


class Tracer:
    """Calls `on_line` before each line of the chosen frames."""

    def __init__(self, on_line: Callable[[FrameType, list[Any]], None]) -> None:
        self.on_line = on_line
        self.active = False
        self._frames: list[FrameType] = []

    def start(self, functions: Collection[str] | None = None) -> None:
        """Follow the named functions, or else those that are running now."""
        if self.active:
            return
        self.active, self._before = True, sys.gettrace()
        self._lines: deque[tuple[FrameType, list[Any]]] = deque(maxlen=_KEPT)
        self._visits: Counter[tuple[str, int]] = Counter()
        names = {name.rpartition(":")[2] for name in functions or ()}

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            wanted = frame.f_code.co_qualname in names and function_of(frame) in (functions or ())
            return self._on_event if wanted else None

        self._frames = [f for f in stack() if functions is None or function_of(f) in functions]
        for frame in self._frames:
            frame.f_trace = self._on_event
        sys.settrace(on_call)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and self.active:
            line = (function_of(frame), frame.f_lineno)
            self._visits[line] += 1
            place = [*line, self._visits[line]]
            self._lines.append((frame, place))
            self.on_line(frame, place)
        return self._on_event

    def stop(self) -> list[list[Any]]:
        """Function, line and visit of what has run in the frames that are still running."""
        if not self.active:
            return []
        self.active = False
        sys.settrace(self._before)
        running = set(stack())
        for frame in (*self._frames, *running):
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        lines = [place for frame, place in self._lines if frame in running]
        self._frames = []
        self._lines.clear()
        return lines


class Counters:
    """Repairs the variable of `for step in range(...)`, whose iterator no frame exposes."""

    def __init__(self, wanted: dict[tuple[str, str], tuple[str, int]]) -> None:
        self.wanted = wanted  # (root, variable): (suspect, the value to start at)
        self.repaired: list[str] = []
        self._patched: dict[str, Any] | None = None

    def on_line(self, frame: FrameType) -> None:
        self._unpatch()
        root = module_of(frame) if frame.f_code.co_name == "<module>" else function_of(frame)
        variable = (root, _loop_variables(frame.f_code).get(frame.f_lineno, ""))
        if variable not in self.wanted or "range" in frame.f_globals:
            return
        suspect, start = self.wanted.pop(variable)

        def range_from_start(*bounds: int) -> range:
            self._unpatch()
            asked = range(*bounds)
            self.repaired.append(suspect)
            return range(start, asked.stop, asked.step)

        self._patched = frame.f_globals
        frame.f_globals["range"] = range_from_start

    def _unpatch(self) -> None:
        if self._patched is not None:
            del self._patched["range"]
            self._patched = None


@functools.cache
def _loop_variables(code: CodeType) -> dict[int, str]:
    """By line, the variable of each `for` statement."""
    instructions = (i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    return {
        store.positions.lineno: store.argval
        for loop, store in pairwise(instructions)
        if loop.opname == "FOR_ITER" and isinstance(store.argval, str)
        if store.positions and store.positions.lineno
    }
