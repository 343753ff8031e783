"""Stop a script whose checkpoint goes elsewhere than {dir}, before it can replace a real one."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, NoReturn

from trainmem.launch.process.identity import Process
from trainmem.observe.discovery.frames import users_line

_DEEPEST = 3  # dicts inside dicts, down to an optimizer's state
_SENDERS = ("socket", "_socket", "_ssl", "sqlite3")  # modules of the objects whose methods send
_SENDS = ("send", "sendall", "sendmsg", "write", "execute", "executemany", "executescript")


class StraySaves:
    """A checkpoint may be put together in memory, or in a temporary file. Then {dir} comes next."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._line: str | None = None  # of a save that has not reached {dir} yet

    def on_torch_save(self, content: Any) -> None:
        if self._line is None and _has_optimizer_state(content, _DEEPEST):
            location = users_line()
            self._line = location.line if location else "an unknown line"
            if sys.getprofile() is None:  # the script's own profiler could not be put back
                sys.setprofile(self._on_call)

    def on_progress(self) -> None:
        """The script writes under {dir}, or hands the save to another thread."""
        if self._line is not None:
            self._line = None
            if sys.getprofile() == self._on_call:
                sys.setprofile(None)

    def check(self) -> None:
        """As training goes on."""
        if self._line is not None:
            self._refuse("and went on training")

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _SENDS:
            owners = type(getattr(function, "__self__", None)).__mro__
            if any(owner.__module__ in _SENDERS for owner in owners):
                self._refuse("and was stopped before it could send it to a server or a database")

    def _refuse(self, then: str) -> NoReturn:
        sys.setprofile(None)
        self._process.channel.refuse(
            f"The script made a checkpoint at {self._line} that did not reach {{dir}}, {then}. The "
            "audit needs a copy for each run, and must not replace a real one; let the script "
            "save under {dir} for the audit. If that one is only a copy to roll back to, pass "
            "--after with the update of a real save."
        )


def _has_optimizer_state(content: Any, depth: int) -> bool:
    if isinstance(content, Mapping) and "param_groups" in content:
        return True
    parts = content.values() if isinstance(content, Mapping) else content
    is_container = isinstance(content, Mapping | list | tuple)
    return bool(depth) and is_container and any(_has_optimizer_state(p, depth - 1) for p in parts)
