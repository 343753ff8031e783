"""Does saving change the live run? Find the code that saves, and undo what it did."""

import ast
import linecache
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any

from trainmem.script.actions.snapshots import Snapshot, compare, repair
from trainmem.script.discovery.access_paths import Scope, function_of, is_library, module_of, stack
from trainmem.script.discovery.layout import survey
from trainmem.script.discovery.live import Live
from trainmem.script.process.channel import Channel
from trainmem.script.protocol import Plan
from trainmem.state.values import copied

# Counters and schedules rightly move beside a save, so only these count.
_CARRIERS = ("weights", "buffers", "gradients", "optimizer", "rng", "average", "wiring", "other")
_MOVED_BY_EVALUATION = ("rng", "buffers")


class SaveBlock:
    """In the reference: remembers from where files were written, to name the lines that save."""

    def __init__(self) -> None:
        self._writes: dict[Path, list[tuple[FrameType, int]]] = {}

    def see_write(self, path: Path) -> None:
        self._writes.setdefault(path, [(frame, frame.f_lineno) for frame in stack()])

    def locate(self, files: set[Path]) -> list[Any] | None:
        """Function, first line and last line, in the innermost frame that is still running."""
        writes, self._writes = self._writes, {}
        calls = next((calls for path, calls in writes.items() if path in files), None)
        calls = calls or next(reversed(writes.values()), [])
        running = set(stack())
        index = next((i for i, (frame, _) in enumerate(calls) if frame in running), None)
        if index is None:
            return None
        frame, line = calls[index]
        if not is_library(module_of(frame)):
            return [function_of(frame), *_block_around(frame.f_code.co_filename, line)]
        # In a framework's loop, take its call of the outermost function that is there to save.
        savers = [i for i in range(index) if calls[i][0].f_code.co_name.endswith("save_checkpoint")]
        if not savers:
            return None
        frame, line = calls[savers[-1] + 1]
        return [function_of(frame), *_block_around(frame.f_code.co_filename, line, widen=False)]


def _block_around(filename: str, line: int, *, widen: bool = True) -> tuple[int, int]:
    """The body of the `if` that decides on the save, or else the one statement that saves."""
    around = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename))))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    for node in reversed(around) if widen else ():
        if isinstance(node, ast.For | ast.While | ast.FunctionDef):
            break
        if isinstance(node, ast.If):
            body = node.body if line <= (node.body[-1].end_lineno or 0) else node.orelse
            if body and line >= body[0].lineno and not _trains(body):
                return body[0].lineno, body[-1].end_lineno or line
            break
    return (around[-1].lineno, around[-1].end_lineno or line) if around else (line, line)


def _trains(body: list[ast.stmt]) -> bool:
    calls = (node for line in body for node in ast.walk(line) if isinstance(node, ast.Call))
    return any(getattr(call.func, "attr", "") in ("step", "backward") for call in calls)


class SaveUndoer:
    """In a further training run: after those lines, puts back what they changed.

    What an evaluation among them draws or updates is not the save's doing.
    """

    def __init__(
        self, plan: Plan, channel: Channel, working: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.function, self.first, self.last, self.update = plan.save_block or [None] * 4
        self.only = plan.undo_only
        self.channel, self.working = channel, working
        self.evaluated = False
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
        with self.working():
            inside = event != "return" and self.first <= frame.f_lineno <= self.last
            if chosen and inside and self._frame is None and event == "line":
                self._enter(frame)
            elif frame is self._frame and not inside:
                self._leave()
            elif self._before and self.evaluated and not self.wrote:
                self._excuse_evaluation(self._before)
        return self._on_event

    def _enter(self, frame: FrameType) -> None:
        scope = Scope()
        live = Live(survey(scope), scope)
        self._frame, self.evaluated, self.wrote = frame, False, False
        self._before = Snapshot(live.layout, copied(live.read()), {})

    def _excuse_evaluation(self, before: Snapshot) -> None:
        self.evaluated = False
        now = Live(before.layout, Scope()).read()
        before.values.update(
            (key, copied(value))
            for key, value in now.items()
            if key.carrier in _MOVED_BY_EVALUATION
        )

    def _leave(self) -> None:
        before, self._frame, self._before = self._before, None, None
        if before is None or not self.wrote:
            return
        sys.settrace(None)
        live = Live(before.layout, Scope())
        moved = [d["name"] for d in compare(live, before) if d["carrier"] in _CARRIERS]
        chosen = [name for name in moved if self.only in (None, name)]
        self.channel.send("undone", differences=repair(live, before, chosen))
