"""The watched process's line to the audit."""

import _thread
import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from trainmem.script.protocol import Plan, event_line


class Channel:
    def __init__(self, plan: Plan) -> None:
        self._events = os.open(plan.events, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._noted: set[str] = set()
        _thread.start_new_thread(_die_with_the_audit, (os.open(plan.lifeline, os.O_RDONLY),))

    def send(self, event: str, **fields: Any) -> None:
        os.write(self._events, event_line(event, **fields))

    def note(self, text: str) -> None:
        """Something that the user should read beside the result."""
        if text not in self._noted:
            self._noted.add(text)
            self.send("note", text=text)

    def halt(self, event: str, **fields: Any) -> NoReturn:
        """Wait to be killed. An exit would let a shell wrapper go on to its next command."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self.send(event, **fields)
        while True:
            time.sleep(60)

    def refuse(self, reason: str) -> NoReturn:
        self.halt("refused", reason=reason)


def _die_with_the_audit(lifeline: int) -> None:
    # The lock comes free however the audit ends, `kill -9` included.
    fcntl.flock(lifeline, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)
