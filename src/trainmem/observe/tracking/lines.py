"""Trace the lines between a save, or a load, and the next forward pass, to find the merge line."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from trainmem.observe.discovery.access_paths import function_of, stack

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
