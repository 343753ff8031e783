"""Wait for the next training pass, with no hook that compiled code could see.

A patched `Module.__call__` would fail torch.compile's guards. So this uses Python's profiling hook,
and only from a save or a load up to that pass.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainmem.observe.compat import compiling

_CALL = nn.Module.__call__.__code__
_SETTERS = ("set_state", "setstate", "manual_seed", "seed")


class NextPass:
    """`on_pass(module, inputs)` returns whether the wait is over. `on_set` gets a generator."""

    def __init__(
        self,
        patches: compiling.UncompiledPatches,
        on_pass: Callable[[Any, Any], bool],
        on_set: Callable[[Any, bool], None],
    ) -> None:
        self._on_pass = patches.uncompiled(on_pass)
        self._on_set = patches.uncompiled(on_set)
        patches.skip_frames(NextPass._on_event, NextPass.stop)
        patches.add("the wait for a pass", self.stop)
        self._hook = self._on_event  # one object, so that it can be known again
        self._depth = 0  # of calls of modules
        self.is_waiting = False

    def start(self) -> None:
        self.is_waiting = True
        if sys.getprofile() is None:  # under a profiler, the backward pass has to do
            self._depth = 0
            sys.setprofile(self._hook)

    def stop(self) -> None:
        self.is_waiting = False
        if sys.getprofile() is self._hook:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_return":
            if (name := getattr(argument, "__name__", "")) in _SETTERS:
                self._on_set(getattr(argument, "__self__", None), "seed" in name)
            return
        code = frame.f_code
        if code is not _CALL and code.co_name not in compiling.ENTRIES:
            return
        if code is not _CALL and not code.co_filename.endswith(compiling.ENTRIES_FILE):
            return
        if event == "return":
            self._depth = max(0, self._depth - 1)
        elif event == "call" and (code is _CALL or "callback" in code.co_freevars):
            self._depth += 1
            if self._depth == 1 and torch.is_grad_enabled():
                variables = frame.f_locals
                inputs = (variables.get("args"), variables.get("kwargs"))
                if self._on_pass(variables["self"] if code is _CALL else None, inputs):
                    self.stop()
