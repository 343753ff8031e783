"""Does saving change the live run? Undo what the lines that save did to it."""

import sys
from types import FrameType
from typing import Any

from trainmem.observe.discovery.access_paths import Scope, function_of, is_library, module_of, stack
from trainmem.observe.discovery.layout import survey
from trainmem.observe.discovery.live import Live
from trainmem.script.actions.repair import compare, repair
from trainmem.script.actions.snapshots import Snapshot
from trainmem.script.events import Undone
from trainmem.script.process.identity import Process
from trainmem.state.storage import Place

# Counters and schedules rightly move beside a save, so only these count.
_CARRIERS = ("weights", "buffers", "gradients", "optimizer", "rng", "average", "wiring", "other")
_MOVED_BY_EVALUATION = ("rng", "buffers")
_on_cpu = Place("cpu").copy


class SaveUndoer:
    """In a further training run: after those lines, puts back what they changed.

    What an evaluation among them draws or updates is not the save's doing.
    """

    def __init__(self, process: Process) -> None:
        self.process, self.only = process, process.plan.undo_only
        self.function, self.first, self.last, self.update = process.plan.save_block or [None] * 4
        self._calls = 0
        self.wrote = False
        self._frame: FrameType | None = None
        self._before: Snapshot | None = None

    def on_update(self, number: int) -> None:
        if number == self.update:
            sys.settrace(self._on_event)
            for frame in stack():
                frame.f_trace = self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        chosen = function_of(frame) == self.function
        if not chosen and (self._frame is None or is_library(module_of(frame))):
            return None
        with self.process.unwatched():
            inside = event != "return" and self.first <= frame.f_lineno <= self.last
            if chosen and inside and self._frame is None and event == "line":
                self._enter(frame)
            elif frame is self._frame and not inside:
                self._leave()
            elif self._before and self._calls != self.process.module_calls and not self.wrote:
                self._excuse_evaluation(self._before)
        return self._on_event

    def _enter(self, frame: FrameType) -> None:
        scope = Scope()
        live = Live(survey(scope), scope)
        self._frame, self._calls, self.wrote = frame, self.process.module_calls, False
        self._before = Snapshot(live.layout, _on_cpu(live.read()), {})

    def _excuse_evaluation(self, before: Snapshot) -> None:
        self._calls = self.process.module_calls
        now = Live(before.layout, Scope()).read()
        before.values.update(
            (key, _on_cpu(value))
            for key, value in now.items()
            if key.carrier in _MOVED_BY_EVALUATION
        )

    def _leave(self) -> None:
        before, self._frame, self._before = self._before, None, None
        if before is None or not self.wrote:
            return
        sys.settrace(None)
        live = Live(before.layout, Scope())
        moved = [each.name for each in compare(live, before) if each.carrier in _CARRIERS]
        chosen = [name for name in moved if self.only in (None, name)]
        self.process.channel.send(Undone(repair(live, before, chosen)))
