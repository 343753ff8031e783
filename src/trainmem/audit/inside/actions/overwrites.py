"""Find the line at which a value that was loaded right stops being right."""

from collections.abc import Collection
from types import FrameType
from typing import Any

from trainmem.audit.inside.actions.differences import suspect_of
from trainmem.launch.process.store import Snapshot
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.frames import shown_line
from trainmem.observe.discovery.live import global_adapters
from trainmem.state.carriers import Key
from trainmem.state.compare import identical

_MOST_LINES = 500  # a loop that skips to its place may run any number


class Overwrites:
    """Follows the global generators and the numbers among `suspects`, up to the merge line."""

    def __init__(self, snapshot: Snapshot, suspects: Collection[str]) -> None:
        self.lines: dict[str, str] = {}  # by suspect
        self._snapshot = snapshot
        self._generators = global_adapters()
        self._variables = {entry.path: entry for entry in snapshot.layout.of_kind("variable")}
        self._keys: dict[str, Key] = {}
        for key, value in snapshot.values.items():
            name = suspect_of(key, snapshot.layout)
            is_number = key.owner in self._variables and _is_number(value)
            if name in suspects and (is_number or key.owner in self._generators):
                self._keys[name] = key
        self._were_right: set[str] = set()
        self._last_line = ""
        self._lines_seen = 0

    def on_line(self, frame: FrameType) -> None:
        """Before each line, and so after the one before."""
        self._lines_seen += 1
        if not self._keys or self._lines_seen > _MOST_LINES:
            return
        scope = Scope(suspended={})
        right = {name for name, key in self._keys.items() if self._is_right(key, scope)}
        self.lines |= dict.fromkeys(self._were_right - right, self._last_line)
        self._were_right = right
        self._last_line = shown_line(frame.f_code.co_filename, frame.f_lineno)

    def _is_right(self, key: Key, scope: Scope) -> bool:
        if key.owner in self._generators:
            value = self._generators[key.owner].read()[key]
        else:
            value = scope.get(self._variables[key.owner].access_paths[0])
        return identical(value, self._snapshot.values[key])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()
