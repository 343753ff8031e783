"""The observer: it hooks torch, and tells a listener of each update, save and load."""

import multiprocessing.process
import multiprocessing.queues
import queue
import random
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainmem.observe.compat import pytorch
from trainmem.observe.compat.compiling import UncompiledPatches
from trainmem.observe.listener import Listener
from trainmem.observe.patches import Patches
from trainmem.observe.tracking import files
from trainmem.observe.tracking.background import HAND_OFF, MODULE_STATE, OPTIMIZER_STATE
from trainmem.observe.tracking.loads import LoadTracker
from trainmem.observe.tracking.saves import SaveTracker
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.observe.tracking.updates import UpdateTracker

HAND_OFFS = (
    (threading.Thread, "start"),
    (multiprocessing.process.BaseProcess, "start"),
    (ThreadPoolExecutor, "submit"),
    (ProcessPoolExecutor, "submit"),
    (queue.Queue, "put"),
    (multiprocessing.queues.Queue, "put"),
)
_STEP_HOOKS = ("before Optimizer.step", "after Optimizer.step")
_LOADABLE = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_GENERATOR_SETTERS = (
    (torch, "set_rng_state", torch.default_generator),
    (torch.random, "set_rng_state", torch.default_generator),
    (np.random, "set_state", np.random),
    (random, "setstate", random),
)


class Observer:
    """Use it in a `with` block, or call `attach` and `detach`. No hook draws a random number.

    Checkpoints are looked for in and below `folder`, if there is one. Without `passes` no
    module's call is hooked, torch.compile can stay on, and an update is whole only at the next
    backward pass.
    """

    def __init__(
        self, listener: Listener, folder: str | Path | None, *, passes: bool = True
    ) -> None:
        self._listener = listener
        self._folder = Path(folder).resolve() if folder else None
        self._passes = passes
        self.patches = Patches() if passes else UncompiledPatches()
        self.thread = TrainingThread(self._on_error)
        self.updates = UpdateTracker(self.thread, listener, self.report_checkpoints)
        self.saves = SaveTracker(self.thread, self.updates, listener)
        self.loads = LoadTracker(self.thread, listener)

    def __enter__(self) -> "Observer":
        self.attach()
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def attach(self) -> None:
        self._hook_training()
        if self._folder:
            self._hook_saves()
            self._hook_loads()
            files.subscribe(self.patches, partial(self._on_file, self._folder))
            files.hook_safetensors(self.patches)

    def detach(self) -> None:
        """Report the last update and save, and undo every hook."""
        if self.patches.names:
            with self.thread.unobserved():
                self.updates.close()
                self.report_checkpoints()
        self.patches.undo()

    def report_checkpoints(self) -> None:
        self.saves.report()
        self.loads.report()

    def _on_error(self, error: Exception) -> None:
        if not self.thread.finished:
            self.thread.finished = True
            self._listener.on_error(error)
            # Torch may be going through its hooks just now, so those stay, and do nothing.
            self.patches.undo(but=_STEP_HOOKS)

    def _on_file(self, folder: Path, operation: files.Operation, path: Path) -> None:
        if path.is_relative_to(folder) and not self.thread.nesting.in_observer:
            with self.thread.unobserved():
                if operation == "write":
                    self.saves.on_write(path)
                elif operation == "read":
                    self.loads.on_read(path)

    def _hook_training(self) -> None:
        updates = self.updates
        if self._passes:
            self.patches.around(*pytorch.MODULE_CALL, updates.call)
            self.patches.before(nn.Module, "zero_grad", updates.on_zero_grad)
            self.patches.before(torch.optim.Optimizer, "zero_grad", updates.on_zero_grad)
        self.patches.around(torch.autograd, "backward", updates.backward)
        self.patches.around(torch.amp.GradScaler, "scale", updates.scale)
        self.patches.around(torch.amp.GradScaler, "step", updates.scaler_step)
        after = self.patches.uncompiled(lambda optimizer, *_: updates.stepped(optimizer))
        self.patches.add("after Optimizer.step", register_optimizer_step_post_hook(after).remove)
        before = self.patches.uncompiled(updates.before_step)
        self.patches.add("before Optimizer.step", register_optimizer_step_pre_hook(before).remove)

    def _hook_saves(self) -> None:
        background = self.saves.background
        self.patches.around(torch, "save", background.writing)
        self.patches.replace(torch.serialization, "save", torch.save)  # so that it can be pickled
        hook_native_writers(self.patches)
        self._tell(torch.optim.Optimizer, "state_dict", self.saves.on_call, OPTIMIZER_STATE)
        self._tell(nn.Module, "state_dict", self.saves.on_call, MODULE_STATE)
        for owner, name in HAND_OFFS:
            self._tell(owner, name, self.saves.on_call, HAND_OFF)

        def hook_distributed(checkpoint: Any) -> None:
            self.patches.around(checkpoint, "save", background.writing)
            self.patches.around(checkpoint, "async_save", background.writing_later)

        self.patches.after_import("torch.distributed.checkpoint", hook_distributed)

    def _hook_loads(self) -> None:
        for kind in _LOADABLE:
            self.patches.before(kind, "load_state_dict", self.loads.on_load)
        for owner, name, generator in _GENERATOR_SETTERS:
            self.patches.before(owner, name, partial(self.loads.on_load, generator))

    def _tell(self, owner: Any, name: str, tracker: Callable[[str], None], call: str) -> None:
        self.patches.before(owner, name, lambda *_, **__: tracker(call))


def hook_native_writers(patches: Patches) -> None:
    """So that those who subscribe to file operations hear of `torch.save` too."""
    for owner, name in pytorch.NATIVE_WRITERS:
        patches.before(owner, name, lambda _, file=None, *rest, **named: files.write(file))
