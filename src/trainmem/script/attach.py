"""Start-up in a watched process: guard files at once, and watch torch if it is ever imported."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from trainmem.script.process.channel import Channel
from trainmem.script.process.guard import Guard
from trainmem.script.protocol import PLAN_VARIABLE, Plan

SEVERAL_RANKS = (
    "The command trains with more than one rank, which the audit does not support; "
    "run it with one process, as in torchrun --nproc-per-node 1."
)


def attach() -> None:
    if PLAN_VARIABLE not in os.environ:
        return
    plan = Plan.read(os.environ[PLAN_VARIABLE])
    channel = Channel(plan)
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        channel.refuse(SEVERAL_RANKS)
    guard = Guard(plan, channel)
    guard.install()

    def watch_torch() -> None:
        from trainmem.script.hooks import install

        install(plan, channel, guard)

    if plan.seed is not None:
        from trainmem.script.process import seeding

        seeding.seed_python(plan.seed)
        _after_import("numpy.random", functools.partial(seeding.seed_numpy, plan.seed))
    _after_import("safetensors", functools.partial(_watch_safetensors, guard))
    _after_import("torch", watch_torch)


def _watch_safetensors(guard: Guard) -> None:
    """It opens files in Rust, out of sight of Python's audit events."""
    library: Any = sys.modules["safetensors"]
    serialize_file, safe_open = library.serialize_file, library.safe_open

    def serialize(tensors: Any, filename: Any, *rest: Any, **named: Any) -> Any:
        guard.writing(filename)
        return serialize_file(tensors, filename, *rest, **named)

    def open_file(filename: Any, *rest: Any, **named: Any) -> Any:
        guard.reading(filename)
        return safe_open(filename, *rest, **named)

    library.serialize_file, library.safe_open = serialize, open_file


def _after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self.action()

            spec.loader.exec_module = execute_then_act
        return spec
