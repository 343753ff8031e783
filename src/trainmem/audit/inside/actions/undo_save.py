"""Does saving change the live run? Undo what the lines that save did to it."""

import sys
from types import FrameType
from typing import Any

from trainmem.audit.inside.actions.describe import all_described
from trainmem.audit.inside.actions.differences import Differences
from trainmem.audit.inside.actions.repair import repair
from trainmem.launch.events import Undone
from trainmem.launch.process.identity import Process
from trainmem.launch.process.store import Snapshot
from trainmem.observe.discovery.access_paths import Scope
from trainmem.observe.discovery.frames import function_of, module_of, stack
from trainmem.observe.discovery.live import Live, surveyed
from trainmem.observe.frameworks import is_library
from trainmem.observe.places import Block
from trainmem.state.carriers import TABLE
from trainmem.state.storage import Place

_on_cpu = Place("cpu").copy


class SaveUndoer:
    """In a further training run: after those lines, puts back what they changed.

    What an evaluation among them draws or updates is not the save's doing.
    """

    def __init__(self, process: Process, block: Block, only: str | None) -> None:
        self._process = process
        self._block = block
        self._only = only
        self.wrote = False
        self._calls_seen = 0
        self._frame: FrameType | None = None
        self._before: Snapshot | None = None

    @property
    def _module_calls(self) -> int:
        return self._process.observer.updates.module_calls

    def start(self) -> None:
        sys.settrace(self._on_event)
        for frame in stack():
            frame.f_trace = self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        chosen = function_of(frame) == self._block.function
        if not chosen and (self._frame is None or is_library(module_of(frame))):
            return None
        with self._process.unobserved():
            inside = event != "return" and self._block.first <= frame.f_lineno <= self._block.last
            if chosen and inside and self._frame is None and event == "line":
                self._enter(frame)
            elif frame is self._frame and not inside:
                self._leave()
            elif self._before and self._calls_seen != self._module_calls and not self.wrote:
                self._excuse_evaluation(self._before)
        return self._on_event

    def _enter(self, frame: FrameType) -> None:
        self._frame = frame
        self._calls_seen = self._module_calls
        self.wrote = False
        self._before = Snapshot.of(surveyed(), {})
        self._before.values = _on_cpu(self._before.values)

    def _excuse_evaluation(self, before: Snapshot) -> None:
        self._calls_seen = self._module_calls
        now = Snapshot.of(Live(before.layout, Scope()), {})
        for key, value in now.values.items():
            if TABLE[key.carrier].moves_in_evaluation:
                before.values[key] = _on_cpu(value)
                before.fingerprint[key] = now.fingerprint[key]

    def _leave(self) -> None:
        before = self._before
        self._frame = self._before = None
        if before is None or not self.wrote:
            return
        sys.settrace(None)
        live = Live(before.layout, Scope())
        moved = [
            suspect
            for suspect in all_described(Differences(live, before))
            if suspect.carrier and not TABLE[suspect.carrier].moves_beside_a_save
        ]
        chosen = [suspect.name for suspect in moved if self._only in (None, suspect.name)]
        self._process.channel.send(Undone(repair(live, before, chosen)))
