"""Repair the variable of `for step in range(...)`, whose iterator no frame exposes."""

from collections.abc import Collection
from types import FrameType
from typing import Any

from trainmem.audit.inside.actions.differences import suspect_of
from trainmem.launch.process.store import Snapshot
from trainmem.observe.compat.python import loop_variables
from trainmem.observe.discovery.frames import function_of, module_of


class LoopCounters:
    def __init__(self, reference: Snapshot, suspects: Collection[str]) -> None:
        self.repaired: list[str] = []
        self._patched: dict[str, Any] | None = None
        # By root and variable: the suspect, and the value to start at.
        self._wanted: dict[tuple[str, str], tuple[str, int]] = {}
        paths = {
            entry.path: entry.access_paths[0] for entry in reference.layout.of_kind("variable")
        }
        for key, value in reference.values.items():
            suspect = suspect_of(key, reference.layout)
            if type(value) is int and suspect in suspects and len(paths.get(key.owner, ())) == 2:
                root, (_, variable) = paths[key.owner]
                self._wanted[root, variable] = (suspect, value)

    def on_line(self, frame: FrameType) -> None:
        self._unpatch()
        root = module_of(frame) if frame.f_code.co_name == "<module>" else function_of(frame)
        variable = (root, loop_variables(frame.f_code).get(frame.f_lineno, ""))
        if variable not in self._wanted or "range" in frame.f_globals:
            return
        suspect, start = self._wanted.pop(variable)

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
