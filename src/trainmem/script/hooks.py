"""Connects the watcher to PyTorch, for the life of the process. No hook draws a random number."""

import functools
import multiprocessing.process
import multiprocessing.queues
import pickle
import queue
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainmem.script.process.guard import Guard
from trainmem.script.process.identity import Process
from trainmem.script.process.imports import ImportReport, after_import
from trainmem.script.process.seeding import seed_torch
from trainmem.script.tracking.loads import LoadTracker
from trainmem.script.tracking.saves import SaveTracker
from trainmem.script.watcher import Watcher


def install(process: Process, guard: Guard, imports: ImportReport | None) -> None:
    plan = process.plan
    if plan.seed is not None:
        seed_torch(plan.seed)
    if plan.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    watcher = Watcher(process, imports)
    _watch_training(watcher)
    _guard_native_writers(guard, process)
    if isinstance(watcher.checkpoints, LoadTracker):
        guard.on_read = watcher.checkpoints.on_read
        _watch_loads(watcher.checkpoints)
    else:
        guard.on_write = watcher.checkpoints.on_write
        _watch_saves(watcher.checkpoints)


def _watch_training(watcher: Watcher) -> None:
    updates, process = watcher.updates, watcher.process
    # A global forward hook would not see keyword arguments, which is all that some models get.
    _wrap(torch.nn.Module, "_call_impl", updates.call)
    _wrap(torch.autograd, "backward", updates.backward)
    _wrap(torch.nn.Module, "zero_grad", updates.zero_grad)
    _wrap(torch.optim.Optimizer, "zero_grad", updates.zero_grad)
    _wrap(torch.amp.GradScaler, "scale", updates.scale)
    _wrap(torch.amp.GradScaler, "step", updates.scaler_step)
    _wrap(_BaseDataLoaderIter, "__next__", watcher.fetch)
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: updates.stepped(optimizer))
    if watcher.role.replay is not None:
        register_optimizer_step_pre_hook(watcher.before_step)
    notice = (
        "torch.compile was turned off for the audit, since watching breaks its graphs: "
        "the result is that of the uncompiled model."
    )
    _before(torch, "compile", lambda *_, **__: process.channel.note(notice))

    def init_process_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if torch.distributed.get_world_size() > 1 and not process.trainer:
            with process.unwatched():
                process.join()
        return result

    if torch.distributed.is_available():
        _wrap(torch.distributed, "init_process_group", init_process_group)


def _guard_native_writers(guard: Guard, process: Process) -> None:
    """These open their files in C++, out of sight of Python's audit events."""

    def check_save(obj: Any, f: Any, *_: Any, **__: Any) -> None:
        if not process.nesting.in_watcher:
            guard.check_destination(f)

    _before(torch, "save", check_save)
    torch.serialization.save = torch.save
    native: Any = torch._C
    for owner, name in (
        (native.PyTorchFileWriter, "__init__"),  # torch.save, torch.export and torch.package
        (native.ScriptModule, "save"),
        (native.ScriptModule, "_save_for_mobile"),
        (native.ScriptFunction, "save"),
    ):
        _before(owner, name, lambda _, file=None, *rest, **named: guard.writing(file))


def _watch_saves(saves: SaveTracker) -> None:
    _wrap(torch, "save", saves.writing)
    torch.serialization.save = torch.save
    _before(torch.optim.Optimizer, "state_dict", lambda *_, **__: saves.on_call("optimizer state"))
    _before(torch.nn.Module, "state_dict", lambda *_, **__: saves.on_call("module state"))
    for owner, name in (
        (threading.Thread, "start"),
        (multiprocessing.process.BaseProcess, "start"),
        (ThreadPoolExecutor, "submit"),
        (ProcessPoolExecutor, "submit"),
        (queue.Queue, "put"),
        (multiprocessing.queues.Queue, "put"),
    ):
        _before(owner, name, lambda *_, **__: saves.on_call("hand-off"))

    def watch_distributed_saves() -> None:
        _wrap(sys.modules["torch.distributed.checkpoint"], "save", saves.writing)
        _wrap(sys.modules["torch.distributed.checkpoint"], "async_save", saves.writing_later)

    after_import("torch.distributed.checkpoint", watch_distributed_saves)


def _watch_loads(loads: LoadTracker) -> None:
    optim = torch.optim
    for kind in (
        torch.nn.Module,
        optim.Optimizer,
        optim.lr_scheduler.LRScheduler,
        torch.amp.GradScaler,
    ):
        _before(kind, "load_state_dict", lambda target, *_, **__: loads.on_load(target))
    for owner, name, generator in (
        (torch, "set_rng_state", torch.default_generator),
        (torch.random, "set_rng_state", torch.default_generator),
        (np.random, "set_state", np.random),
        (random, "setstate", random),
    ):
        _before(owner, name, lambda *_, target=generator, **__: loads.on_load(target))
    _wrap(torch, "load", loads.reading)
    _wrap(pickle, "load", loads.reading)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _before(owner: Any, name: str, action: Callable[..., None]) -> None:
    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    _wrap(owner, name, around)
