"""The running frames, and which of them are the user's own code. This imports no torch."""

import functools
import inspect
import sys
import sysconfig
from pathlib import Path
from types import FrameType

from trainmem.observe.compat.python import qualified_name
from trainmem.observe.frameworks import is_library

_OUR_CODE = tuple(str(Path(__file__).parents[2] / name) for name in ("observe", "script"))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def stack() -> list[FrameType]:
    """The running frames, innermost first, without the observer's and the audit's."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OUR_CODE):
            frames.append(frame)
        frame = frame.f_back
    return frames


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def function_of(frame: FrameType) -> str:
    return f"{module_of(frame)}:{qualified_name(frame.f_code)}"


def is_main(module: str) -> bool:
    """multiprocessing lists the script a second time, as __mp_main__."""
    return module in ("__main__", "__mp_main__")


@functools.cache
def is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return not isinstance(file, str) or file.startswith(_INSTALLED) or "site-packages" in file


def users_line() -> str | None:
    """The innermost running line of the user's own code, such as "train.py:88"."""
    frames = [frame for frame in stack() if not is_library(module_of(frame))]
    local = [f for f in frames if is_main(module_of(f)) or not is_installed(module_of(f))]
    for frame in (local or frames)[:1]:
        return shown_line(frame.f_code.co_filename, frame.f_lineno)
    return None


def shown_line(filename: str, line: int) -> str:
    file = Path(filename)
    shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file.name
    return f"{shown}:{line}"
