"""Where a script goes on after a save, if that is not in the middle of a loader's epoch."""

import ast
import functools
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trainmem.keeping.kept import Statement
from trainmem.observe.compat.compiling import UncompiledPatches
from trainmem.observe.compat.pytorch import is_traced
from trainmem.observe.tracking.lines import Lines, moved_line, users_lines
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.state.checksums import checksum

Site = tuple[str, ...]


def site_of(lines: Lines) -> str:
    """By their text, which an edit elsewhere does not change."""
    return checksum([(name, linecache.getline(*line).strip()) for name, line in lines.items()])


def statement_after(saving: Lines, training: Lines) -> Statement | None:
    """The next one in the innermost loop that both saves and trains."""
    shared = [(name, line) for name, (_, line) in saving.items() if name in training]
    # A script that has left its loop to save, as on pre-emption, would have begun the next round.
    for function, saves_at in (*shared, *((name, line) for name, (_, line) in training.items())):
        file, trains_at = training[function]
        if lines := _next(file, saves_at, trains_at):
            return Statement(function, *lines, linecache.getline(file, lines[0]))
    return None


@functools.cache
def _next(file: str, saves_at: int, trains_at: int) -> tuple[int, int] | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # it has been edited since
        return None
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    for loop in reversed(loops):
        spans = [(node.lineno, node.end_lineno or node.lineno) for node in loop.body]
        saving, training = (
            [at for at, (first, last) in enumerate(spans) if first <= line <= last]
            for line in (saves_at, trains_at)
        )
        if not (saving and training):
            continue
        if saving < training:
            return spans[saving[0] + 1]
        if isinstance(loop, ast.For):  # whose head may draw the batch
            return loop.lineno, loop.iter.end_lineno or loop.lineno
        return spans[0]
    return None


@functools.cache
def lines_of(statement: Statement, file: str) -> range:
    """Where it stands in this run's script."""
    first = moved_line(file, statement.first, checksum(statement.text))
    return range(first, first + statement.last - statement.first + 1) if first else range(0)


class Passes:
    """Sees the outermost calls of trainable modules, but only while it is asked to.

    `on_pass` gets the site and the inputs. It returns the inputs to use, and what to tell of the
    output. No hook is in place while a module runs, so torch.compile sees none.
    """

    def __init__(self, thread: TrainingThread) -> None:
        self._thread = thread
        self._patches = UncompiledPatches()
        self._on_pass: Callable[[nn.Module, Site, Any], Any] | None = None
        self._on_output: Callable[[Any], None] | None = None

    def follow(
        self,
        on_pass: Callable[[nn.Module, Site, Any], Any],
        on_output: Callable[[Any], None] | None = None,
    ) -> None:
        self._on_pass, self._on_output = on_pass, on_output
        self._hook()

    def stop(self) -> None:
        self._on_pass = None
        self._patches.undo()

    def _hook(self) -> None:
        if self._on_pass and "Module.__call__" not in self._patches.names:
            self._patches.around(nn.Module, "__call__", self._call)

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not thread.is_current() or thread.nesting.inside or is_traced():
            return original(module, *args, **kwargs)
        self._patches.undo()
        may_train = False
        with thread.unobserved():
            may_train = torch.is_grad_enabled() and _is_trainable(module)
            if may_train and self._on_pass:
                site = (type(module).__name__, str(module.training), *users_lines())
                args, kwargs = self._on_pass(module, site[:3], (args, kwargs))
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._hook()
        if may_train and self._on_output:
            with thread.unobserved():
                self._on_output(output)
        return output


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in nn.Module.parameters(module))
