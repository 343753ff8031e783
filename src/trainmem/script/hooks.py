"""Connects the watcher to PyTorch. No hook changes a value or draws a random number."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainmem.script.process.channel import Channel
from trainmem.script.process.guard import Guard
from trainmem.script.process.seeding import seed_torch
from trainmem.script.protocol import Plan
from trainmem.script.watcher import Watcher


def install(plan: Plan, channel: Channel, guard: Guard) -> None:
    if plan.seed is not None:
        seed_torch(plan.seed)
    if plan.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    watcher = Watcher(plan, channel)
    guard.on_write, guard.on_read = watcher.on_write, watcher.on_read

    def save(original: Any, obj: Any, f: Any, *rest: Any, **named: Any) -> Any:
        watcher.check_destination(f)
        guard.writing(f)  # the file is opened in C++
        with watcher.saves.under_way:
            return original(obj, f, *rest, **named)

    def compile_(original: Any, *rest: Any, **named: Any) -> Any:
        channel.note(
            "torch.compile was turned off for the audit, since watching breaks its graphs: "
            "the result is that of the uncompiled model."
        )
        return original(*rest, **named)

    # A global forward hook would not see keyword arguments, which is all that some models get.
    _wrap(torch.nn.Module, "_call_impl", watcher.call)
    _wrap(torch.autograd, "backward", watcher.backward)
    _wrap(torch.nn.Module, "zero_grad", watcher.zero_grad)
    _wrap(torch.optim.Optimizer, "zero_grad", watcher.zero_grad)
    _wrap(torch.amp.GradScaler, "step", watcher.scaler_step)
    _wrap(_BaseDataLoaderIter, "__next__", watcher.batches.fetch)
    _wrap(torch, "compile", compile_)
    _wrap(torch, "save", save)
    torch.serialization.save = torch.save
    register_optimizer_step_post_hook(lambda optimizer, args, kwargs: watcher.stepped(optimizer))


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
