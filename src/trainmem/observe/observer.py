"""The observer: it hooks torch, and tells a listener of each update, save and load."""

import multiprocessing.process
import multiprocessing.queues
import pickle
import queue
import random
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial, wraps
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
from trainmem.observe.tracking.background import MODULE_STATE, OPTIMIZER_STATE
from trainmem.observe.tracking.loads import LoadTracker
from trainmem.observe.tracking.saves import SaveTracker
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.observe.tracking.updates import UpdateTracker

_HAND_OFFS = (
    (threading.Thread, "start"),
    (multiprocessing.process.BaseProcess, "start"),
    (ThreadPoolExecutor, "submit"),
    (ProcessPoolExecutor, "submit"),
    (queue.Queue, "put"),
    (multiprocessing.queues.Queue, "put"),
)
_ROUTINE_UPDATES = 8  # after which a call that comes at each of them is no longer worth its hook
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

    Saves and loads are seen by their calls, and in `folder` also by their files. Without `passes`
    no module's call is hooked, torch.compile can stay on, and the listener gets no update's record.
    """

    def __init__(
        self, listener: Listener, folder: str | Path | None, *, passes: bool = True
    ) -> None:
        self._listener = listener
        self._folder = Path(folder).resolve() if folder else None
        self._passes = passes
        self.patches = Patches() if passes else UncompiledPatches()
        self.thread = TrainingThread(self._on_error)
        self.updates = UpdateTracker(
            self.thread, listener, self.report_checkpoints, sees_forward_passes=passes
        )
        self.saves = SaveTracker(self.thread, self.updates, listener, observes_files=bool(folder))
        self.loads = LoadTracker(self.thread, listener)

    def __enter__(self) -> "Observer":
        self.attach()
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def attach(self) -> None:
        self._hook_training()
        self._hook_saves()
        self._hook_loads()
        if self._folder:
            hook_native_writers(self.patches)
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
        for name in ("add_param_group", "__setstate__"):  # the second is for one that is unpickled
            self.patches.before(torch.optim.Optimizer, name, updates.on_param_group)
        self.patches.before(torch.cuda.CUDAGraph, "capture_begin", updates.graphs.begin)
        self.patches.around(torch.cuda.CUDAGraph, "replay", updates.replay)
        after = self.patches.uncompiled(updates.stepped)
        self.patches.add("after Optimizer.step", register_optimizer_step_post_hook(after).remove)
        before = self.patches.uncompiled(updates.before_step)
        self.patches.add("before Optimizer.step", register_optimizer_step_pre_hook(before).remove)

    def _hook_saves(self) -> None:
        patches = self.patches
        calls = self.saves.calls
        patches.around(torch, "save", partial(calls.writing, "f"))
        patches.replace(torch.serialization, "save", torch.save)
        patches.around(pickle, "dump", partial(calls.writing, "file"))
        for name in ("savez", "savez_compressed"):
            patches.around(np, name, calls.writing_arrays)
        self._tell(torch.optim.Optimizer, "state_dict", self.saves.on_call, OPTIMIZER_STATE)
        self._hook_module_state()
        for owner, name in _HAND_OFFS:
            patches.around(owner, name, self.saves.handing_off)

        def hook_safetensors(library: Any) -> None:
            for name in ("save", "save_file"):
                patches.around(library, name, partial(calls.writing, "filename"))

        def hook_distributed(library: Any) -> None:
            patches.around(library, "save", partial(calls.writing, "checkpoint_id"))
            patches.around(library, "async_save", partial(calls.writing_later, "checkpoint_id"))

        patches.after_import("safetensors.torch", hook_safetensors)
        patches.after_import("torch.distributed.checkpoint", hook_distributed)

    def _hook_module_state(self) -> None:
        """An average may ask for it at every update, and each module asks its children."""
        original = nn.Module.state_dict
        self.patches.before(nn.Module, "state_dict", self._on_module_state)
        hooked = nn.Module.state_dict

        @wraps(original)
        def state_dict(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("prefix"):
                return original(*args, **kwargs)
            return hooked(*args, **kwargs)

        self.patches.replace(nn.Module, "state_dict", state_dict)

    def _on_module_state(self, *_: Any, **__: Any) -> None:
        self.saves.on_call(MODULE_STATE)
        if self.saves.calls.routine_updates > _ROUTINE_UPDATES and not self._folder:
            self.patches.undo(but=set(self.patches.names) - {"Module.state_dict"})

    def _hook_loads(self) -> None:
        patches = self.patches
        loads = self.loads
        patches.around(torch, "load", partial(loads.reading, 0, "f"))
        patches.replace(torch.serialization, "load", torch.load)
        for kind in _LOADABLE:
            patches.around(kind, "load_state_dict", loads.loading)
        for owner, name, generator in _GENERATOR_SETTERS:
            patches.around(owner, name, partial(loads.setting, generator))
        patches.before(torch, "manual_seed", loads.on_seed)

        def hook_safetensors(library: Any) -> None:
            patches.around(library, "load_file", partial(loads.reading, 0, "filename"))

        def hook_distributed(library: Any) -> None:
            patches.around(library, "load", partial(loads.reading, 1, "checkpoint_id"))

        patches.after_import("safetensors.torch", hook_safetensors)
        patches.after_import("torch.distributed.checkpoint", hook_distributed)

    def _tell(self, owner: Any, name: str, tracker: Callable[[str], None], call: str) -> None:
        self.patches.before(owner, name, lambda *_, **__: tracker(call))


def hook_native_writers(patches: Patches) -> None:
    """So that those who subscribe to file operations hear of `torch.save` too."""
    for owner, name in pytorch.NATIVE_WRITERS:
        patches.before(owner, name, lambda _, file=None, *rest, **named: files.write(file))
