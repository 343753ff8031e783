"""Import the libraries once, then fork for each run. The script itself always runs anew.

This runs while Python starts the user's program. A forked child returns from `serve`, and Python
goes on to run the script in it.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import random
import select
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmem.files import write_atomically

_ALWAYS = ("torch", "numpy.random", "torch._dynamo")
_SLOW_TO_TEAR_DOWN = ("torch", "sympy")
_SURVIVE_A_FORK = ("jemalloc_bg_thd",)  # threads of an allocator that restarts them in the child
_DRIVERS = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg", "/dev/accel")


def serve(descriptor: int, entry_point: str) -> None:
    """Answer the audit's requests, one a line. Returns only in a child."""
    preloaded: list[str] = []
    atexit.register(_skip_teardown, preloaded)  # the first to register is the last to run
    drew = _preload([*_ALWAYS, entry_point])
    children: dict[int, str] = {}
    with os.fdopen(descriptor, "rb", closefd=False) as requests:
        while True:
            _reap(children)
            if not select.select([descriptor], [], [], 0.005 if children else None)[0]:
                continue
            if not (line := requests.readline()):
                os._exit(0)
            request = json.loads(line)
            if "modules" in request:
                torch_state = sys.modules["torch"].get_rng_state()
                drew |= _preload(request["modules"])
                drew |= not torch_state.equal(sys.modules["torch"].get_rng_state())
                answer: Any = {"safe": _can_fork(), "drew": drew}
            elif answer := os.fork():
                children[answer] = request["status"]
            else:
                break
            os.write(descriptor, json.dumps(answer).encode() + b"\n")
    os.close(descriptor)
    preloaded += [name for name in sys.modules if name.partition(".")[0] in _SLOW_TO_TEAR_DOWN]
    _become(request)


def _skip_teardown(modules: list[str]) -> None:
    """Taking torch apart copies most of a fork's memory, and can take longer than the run.

    Python still finalizes all that the script has made, and so closes its files.
    """
    for name in modules:
        sys.modules.pop(name, None)
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # with the exit status, ahead of the libraries' destructors


def _preload(names: Any) -> bool:
    """True if that drew random numbers, which the script's own imports would then not draw."""
    numpy: Any = importlib.import_module("numpy.random")
    before = (random.getstate(), repr(numpy.get_state()))
    gc.disable()
    for name in names:
        with suppress(Exception):  # the script will meet the same error, if it matters
            importlib.import_module(name)
    for value in gc.get_objects():
        # All children share what an import made, such as the temporary folder of an older torch.
        if type(value) is weakref.finalize:
            value.atexit = False
    gc.freeze()  # a collection in a child would copy every page
    gc.enable()
    return before != (random.getstate(), repr(numpy.get_state()))


def _can_fork() -> bool:
    """Not once a GPU's driver is open or a thread is up: neither works in a child."""
    if not (child := os.fork()):  # a BLAS library stops its idle threads at a fork
        os._exit(0)
    os.waitpid(child, 0)
    threads = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    alone = sum(name not in _SURVIVE_A_FORK for name in threads) == 1
    return alone and not any(name.startswith(_DRIVERS) for name in files)


def _reap(children: dict[int, str]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(OSError):
                write_atomically(Path(children.pop(pid)), str(os.waitstatus_to_exitcode(status)))


def _become(request: dict[str, Any]) -> None:
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.update(request["environment"])
    output = os.open(request["output"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.argv += request["arguments"]
    sys.orig_argv += request["arguments"]
    # As in a new process. `random` does this by itself.
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy.random"].seed()
