"""Start-up in a watched process: guard files at once, and watch torch if it is ever imported."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from trainmem.script.events import Attached
from trainmem.script.process import seeding
from trainmem.script.process.channel import Channel
from trainmem.script.process.guard import Guard
from trainmem.script.process.identity import Process
from trainmem.script.process.imports import ImportReport, after_import
from trainmem.script.protocol import PLAN_VARIABLE, ROOT_VARIABLE, SERVER_VARIABLE, decoded


def attach() -> None:
    guards: list[Guard] = []  # a warm start imports safetensors before there is a guard
    after_import("safetensors", functools.partial(_watch_safetensors, guards))
    if SERVER_VARIABLE in os.environ:
        from trainmem.script.process.warm_start import serve

        serve(int(os.environ.pop(SERVER_VARIABLE)))
    if PLAN_VARIABLE not in os.environ:
        return
    plan = decoded(Path(os.environ[PLAN_VARIABLE]).read_bytes())
    channel = Channel(plan)
    guard, imports = Guard(plan, channel), None
    if os.environ.pop(ROOT_VARIABLE, None) == str(os.getppid()):
        channel.send(Attached(sys.orig_argv, len(sys.argv) - 1))
        imports = ImportReport(channel)
        guard.listeners.append(imports.on_audit_event)
    guards.append(guard)
    guard.install()

    def watch_torch() -> None:
        from trainmem.script.hooks import install

        install(Process(plan, channel), guard, imports)

    if plan.seed is not None:
        seeding.seed_python(plan.seed)
        after_import("numpy.random", functools.partial(seeding.seed_numpy, plan.seed))
    after_import("torch", watch_torch)


def _watch_safetensors(guards: list[Guard]) -> None:
    """It opens files in Rust, out of sight of Python's audit events."""
    library: Any = sys.modules["safetensors"]
    serialize_file, safe_open = library.serialize_file, library.safe_open

    def serialize(tensors: Any, filename: Any, *rest: Any, **named: Any) -> Any:
        for guard in guards:
            guard.writing(filename)
        return serialize_file(tensors, filename, *rest, **named)

    def open_file(filename: Any, *rest: Any, **named: Any) -> Any:
        for guard in guards:
            guard.reading(filename)
        return safe_open(filename, *rest, **named)

    library.serialize_file, library.safe_open = serialize, open_file
