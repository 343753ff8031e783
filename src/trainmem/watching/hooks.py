"""The calls that show a save or a load, wherever its bytes go."""

import os
import pickle
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from trainmem.observe.compat.pytorch import LoaderIterator, progress_of
from trainmem.observe.observer import HAND_OFFS
from trainmem.observe.patches import Patches
from trainmem.watching.store import Loader

_FROM_THE_START = (BatchSampler, DistributedSampler, RandomSampler, SequentialSampler)


class Events(Protocol):
    def on_optimizer_built(self) -> None: ...
    def on_state_asked(self, *, of_optimizer: bool) -> None: ...
    def on_hand_over(self) -> None: ...
    def on_writing(self, content: Any, destination: str | None) -> None: ...
    def on_written(self) -> None: ...
    def on_loading(self, source: str | None) -> None: ...
    def on_generator_set(self, generator: Any, is_seeded: bool) -> None: ...
    def on_loader_seed(self, *, is_drawn: bool) -> None: ...


class Hooks:
    """`safely(function, *args)` calls it, and keeps any error from the job."""

    def __init__(self, events: Events, patches: Patches, safely: Callable[..., None]) -> None:
        self._events = events
        self._patches = patches
        self._safely = safely
        self._iterators: list[weakref.ref[Any]] = []

    def install(self) -> None:
        events, patches = self._events, self._patches
        optimizer = torch.optim.Optimizer
        self._tell(optimizer, "add_param_group", events.on_optimizer_built)
        self._tell(optimizer, "state_dict", partial(events.on_state_asked, of_optimizer=True))
        self._tell(nn.Module, "state_dict", partial(events.on_state_asked, of_optimizer=False))
        for owner, name in HAND_OFFS:
            self._tell(owner, name, events.on_hand_over)
        for kind in (optimizer, nn.Module):
            self._tell(kind, "load_state_dict", partial(events.on_loading, None))
        patches.around(torch, "save", partial(self._write, "f"))
        patches.around(torch, "load", partial(self._read, 0, "f"))
        for name in ("save", "load"):  # so that they can still be pickled
            patches.replace(torch.serialization, name, getattr(torch, name))
        for library, name in ((pickle, "dump"), (np, "savez"), (np, "savez_compressed")):
            patches.around(library, name, partial(self._write, "file"))
        patches.around(np.random, "set_state", self._set_numpy)
        patches.around(LoaderIterator, "__init__", self._new_iterator)
        patches.after_import("safetensors.torch", self._hook_safetensors)
        patches.after_import("torch.distributed.checkpoint", self._hook_distributed)

    def _hook_safetensors(self, library: Any) -> None:
        for name in ("save", "save_file"):
            self._patches.around(library, name, partial(self._write, "filename"))
        self._patches.around(library, "load_file", partial(self._read, 0, "filename"))

    def _hook_distributed(self, library: Any) -> None:
        for name in ("save", "async_save"):
            self._patches.around(library, name, partial(self._write, "checkpoint_id"))
        self._patches.around(library, "load", partial(self._read, 1, "checkpoint_id"))

    def _tell(self, owner: Any, name: str, event: Callable[[], None]) -> None:
        self._patches.before(owner, name, lambda *_, **__: self._safely(event))

    def _write(self, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        def before() -> None:
            content = args[0] if args else next(iter(kwargs.values()), None)
            self._events.on_writing(content, _name(args[1:2], kwargs.get(keyword)))

        self._safely(before)
        result = original(*args, **kwargs)
        self._safely(self._events.on_written)
        return result

    def _read(self, place: int, keyword: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._safely(lambda: self._events.on_loading(_name(args[place:], kwargs.get(keyword))))
        return original(*args, **kwargs)

    def _set_numpy(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._safely(self._events.on_generator_set, np.random, False)

    def _new_iterator(self, original: Any, iterator: Any, loader: Any) -> None:
        """It draws a seed for its workers. Without any, that draw has no effect."""
        self._safely(partial(self._events.on_loader_seed, is_drawn=False))
        original(iterator, loader)
        self._safely(self._keep_iterator, iterator, loader)

    def _keep_iterator(self, iterator: Any, loader: Any) -> None:
        self._iterators = [
            *filter(lambda known: known() is not None, self._iterators),
            weakref.ref(iterator),
        ]
        if not loader.num_workers:
            self._events.on_loader_seed(is_drawn=True)

    def loaders(self) -> list[Loader]:
        """Those in the middle of an epoch, the furthest on first."""
        found = []
        for iterator in (known() for known in self._iterators):
            yielded, length, sampler = (
                progress_of(iterator) if iterator is not None else (0, 0, None)
            )
            if yielded and (length is None or yielded < length):
                samplers = (sampler, getattr(sampler, "sampler", sampler))
                restarts = all(type(each) in _FROM_THE_START for each in samplers)
                found.append(Loader(yielded, length and length - yielded, restarts))
        return sorted(found, key=lambda loader: -loader.yielded)


def _name(positional: tuple[Any, ...], named: Any) -> str | None:
    """The last two parts of a path. A URL's earlier parts and its query may hold a secret."""
    target = positional[0] if positional else named
    target = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if not isinstance(target, str | os.PathLike):
        return None
    path = os.fsdecode(target)
    if "://" in path:
        path = path.partition("://")[2].partition("?")[0].partition("/")[2]
    return "/".join(path.rstrip("/").split("/")[-2:])
