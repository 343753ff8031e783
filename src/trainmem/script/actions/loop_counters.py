"""Repair the variable of `for step in range(...)`, whose iterator no frame exposes."""

import dis
import functools
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from trainmem.observe.discovery.access_paths import function_of, module_of


class LoopCounters:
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
