"""Attach the observer for the life of the process, and add the hooks that only the audit needs."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainmem.audit.inside.sync.after_load import AfterLoad
from trainmem.audit.inside.sync.after_save import AfterSave
from trainmem.audit.inside.watcher import Watcher
from trainmem.launch.events import Watching
from trainmem.launch.plans import Launch, ResumePlan, is_diverted
from trainmem.launch.process.channel import Channel
from trainmem.launch.process.guard import Guard
from trainmem.launch.process.imports import ImportReport
from trainmem.launch.process.seeding import seed_torch
from trainmem.observe.compat.pytorch import AutogradEngine, LoaderIterator
from trainmem.observe.discovery.frames import is_local, module_of, stack

_NOT_COMPILED = (
    "torch.compile was turned off for the audit, since watching breaks its graphs: "
    "the result is that of the uncompiled model."
)


def install(launch: Launch, channel: Channel, guard: Guard, imports: ImportReport | None) -> None:
    if launch.seed is not None:
        seed_torch(launch.seed)
    if launch.options.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
    watcher = Watcher(launch, channel, guard, imports)
    watcher.observer.attach()
    channel.send(Watching())
    if launch.options.keep:
        _keep(launch, watcher, channel)
    patches = watcher.observer.patches
    patches.around(LoaderIterator, "__next__", watcher.fetch)
    patches.before(torch, "compile", lambda *_, **__: _note_compile(channel))
    patches.after_import("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
    patches.replace(*AutogradEngine.OWNER, AutogradEngine(watcher.observer.updates.backward))
    register_optimizer_step_post_hook(lambda *_: watcher.role.after_step())
    if watcher.role.replay:
        register_optimizer_step_pre_hook(watcher.before_step)
    _check_destinations(watcher, guard)
    watcher.process.join_with_the_group()
    sync_point = watcher.role.sync_point
    if isinstance(sync_point, AfterLoad) and sync_point.plan.look_in:
        for library in (torch, pickle):
            patches.around(library, "load", sync_point.keep_unpickled)


def _keep(launch: Launch, watcher: Watcher, channel: Channel) -> None:
    """All runs share one shelf, as the lives of a job do. A changed run adds nothing to it."""
    from trainmem.keeping.keeper import Keeper
    from trainmem.keeping.shelf import Shelf

    ends_at_save = isinstance(launch.plan, ResumePlan) and launch.plan.ends_at_save
    shelf = Shelf(Path(launch.scratch, "kept"), most=None, ends_at_saves=ends_at_save)
    requests = None if is_diverted(launch.plan) or ends_at_save else launch.file("keep-request")
    say = channel.log if ends_at_save else channel.note
    Keeper(launch.options.keep, shelf, requests, watcher.observer, say).attach(watcher)


def _note_compile(channel: Channel) -> None:
    """Libraries decorate functions as they are imported, whether or not the script uses them."""
    imported = (module_of(frame) for frame in stack() if frame.f_code.co_name == "<module>")
    if all(map(is_local, imported)):
        channel.note(_NOT_COMPILED)


def _check_destinations(watcher: Watcher, guard: Guard) -> None:
    def check(obj: Any, f: Any, *_: Any, **__: Any) -> None:
        if not watcher.observer.thread.nesting.in_observer:
            guard.check_destination(f)
            sync_point = watcher.role.sync_point
            if isinstance(sync_point, AfterSave) and watcher.observer.thread.is_current():
                with watcher.process.unobserved():
                    sync_point.on_torch_save(obj, f)

    watcher.observer.patches.before(torch, "save", check)
    watcher.observer.patches.replace(torch.serialization, "save", torch.save)
