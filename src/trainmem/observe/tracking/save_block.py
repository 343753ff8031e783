"""Find the lines of the script that save."""

import ast
import linecache
from pathlib import Path
from types import FrameType

from trainmem.observe.discovery.frames import (
    function_of,
    module_of,
    running_lines,
    stack,
    users_line,
)
from trainmem.observe.frameworks import is_library, is_there_to_save
from trainmem.observe.places import Block, Location


class SaveBlock:
    """Remembers from where files were written, to name the lines that save."""

    def __init__(self) -> None:
        self._writes: dict[Path, list[tuple[FrameType, int]]] = {}

    def see_write(self, path: Path) -> None:
        self._writes.setdefault(path, running_lines())

    def line(self, files: list[Path]) -> Location | None:
        """The user's line that leads to all of these files, and not a hook that writes one."""
        stacks = [lines for path, lines in self._writes.items() if path in files]
        if not (stacks := stacks or list(self._writes.values())):
            return None
        shared = set.intersection(*({frame for frame, _ in lines} for lines in stacks))
        of_first = users_line(stacks[0])
        of_all = users_line([line for line in stacks[0] if line[0] in shared])
        if of_first and of_all and of_first.line != of_all.line and of_all.inside:
            return of_all
        return of_first

    def locate(self, files: list[Path]) -> Block | None:
        """The lines in the innermost frame that is still running."""
        writes = self._writes
        calls = next((calls for path, calls in writes.items() if path in files), None)
        calls = calls or next(reversed(writes.values()), [])
        running = set(stack())
        index = next((i for i, (frame, _) in enumerate(calls) if frame in running), None)
        if index is None:
            return None
        frame, line = calls[index]
        if not is_library(module_of(frame)):
            return Block(function_of(frame), *_block_around(frame.f_code.co_filename, line))
        # In a framework's loop, take its call of the outermost function that is there to save.
        savers = [i for i in range(index) if is_there_to_save(calls[i][0].f_code.co_name)]
        if not savers:
            return None
        frame, line = calls[savers[-1] + 1]
        lines = _block_around(frame.f_code.co_filename, line, widen=False)
        return Block(function_of(frame), *lines)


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
