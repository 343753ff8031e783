"""Hold a signal's handler back until our own work is done.

Python runs a handler between any two lines. Inside a hook, the exception that it raises would pass
for an error of ours, and the checkpoint that it saves would not be seen.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from functools import partial
from typing import Any

from trainmem.observe.patches import Patches
from trainmem.observe.tracking.thread import TrainingThread


class _HeldBack:
    def __init__(self, handler: Any, thread: TrainingThread) -> None:
        self.handler = handler
        self._thread = thread

    def __call__(self, number: int, frame: Any) -> Any:
        nesting = self._thread.nesting
        if not nesting.in_observer:
            return self.handler(number, frame)
        nesting.held_back.setdefault(number, partial(self.handler, number, frame))
        return None


def hold_handlers_back(patches: Patches, thread: TrainingThread) -> None:
    """The script still sees its own handlers in what `signal` returns."""

    def wrapped(handler: Any) -> Any:
        # KeyboardInterrupt is no Exception, so it gets through by itself.
        is_plain = not callable(handler) or handler is signal.default_int_handler
        return handler if is_plain else _HeldBack(handler, thread)

    def unwrapped(handler: Any) -> Any:
        return handler.handler if type(handler) is _HeldBack else handler

    def set_handler(original: Any, number: int, handler: Any) -> Any:
        return unwrapped(original(number, wrapped(handler)))

    def get_handler(original: Any, number: int) -> Any:
        return unwrapped(original(number))

    def change_all(change: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _signal.valid_signals():
                handler = _signal.getsignal(number)
                if (changed := change(handler)) is not handler:
                    _signal.signal(number, changed)

    change_all(wrapped)
    patches.add("signal handlers", partial(change_all, unwrapped))
    # `signal.signal` goes through these, also where the script has imported it by name.
    patches.around(_signal, "signal", set_handler)
    patches.around(_signal, "getsignal", get_handler)
