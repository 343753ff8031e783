"""The script's side of a rehearsal: it trains as it is, with its writes diverted."""

import gc
import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path, PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch

from trainmem.launch import events
from trainmem.launch.plans import Launch, RehearsalPlan
from trainmem.launch.process import confinement
from trainmem.launch.process.channel import HOST, Channel
from trainmem.launch.process.guard import Guard
from trainmem.launch.process.identity import Process
from trainmem.launch.protocol import output_mark
from trainmem.observe.discovery.frames import module_of, stack
from trainmem.observe.frameworks import is_plumbing, package
from trainmem.observe.listener import Listener
from trainmem.observe.observer import Observer
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.privacy import traceback_text

_MOST_OBJECTS = 50_000
_MOST_IN_ONE = 500  # the rest of a long list is data
_LONGEST_PATH = 1000


def install(launch: Launch, channel: Channel, guard: Guard, imports: object) -> None:
    observer = _Rehearsing(launch, channel, guard).observer
    observer.attach()
    observer.patches.after_import(
        "torch._dynamo", lambda _: torch.compiler.set_stance("force_eager")
    )


class _Rehearsing(Listener):
    def __init__(self, launch: Launch, channel: Channel, guard: Guard) -> None:
        assert isinstance(launch.plan, RehearsalPlan)
        self._plan = launch.plan
        self._launch = launch
        self._channel = channel
        self._guard = guard
        self._has_read = False
        self._has_begun = False
        self.observer = Observer(self, launch.dir, passes=False)
        self._process = Process(launch, channel, self.observer, lambda: None)
        self._process.join_with_the_group()

    def on_read(self, path: Path) -> None:
        self._has_read = True

    def during_load(self) -> AbstractContextManager[Any]:
        """A repair comes before the first pass, and the script may save between the two."""
        if self._plan.resumes and self._has_read:
            with self._process.unobserved():
                self._begin()
        return nullcontext()

    def on_start(self, record: UpdateRecord) -> None:
        self._process.join()
        self._begin()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self._guard.state_may_change()
        # Not in the event, since --debug keeps those, and any string of the script's may be here.
        paths = self._launch.file(f"paths-{HOST}-{os.getpid()}.json")
        named = list(dict.fromkeys(_paths_in(stack())))
        paths.write_text(json.dumps([named, list(map(str, self._guard.written.copy()))]))
        caches = list(map(str, confinement.library_caches()))
        self._channel.send(events.Rehearsing(str(Path.cwd()), str(paths), caches))
        while paths.exists():  # it goes once the folders are listed
            time.sleep(0.01)
        for stream in (1, 2):
            with suppress(OSError):
                os.write(stream, output_mark(self._launch.out))

    def on_step(self, optimizer: Any, begins_update: bool) -> None:
        if begins_update:
            number = self.observer.updates.count
            self._channel.send(events.Update(number, 0, [], {}))
            if number > self._plan.updates:
                self._channel.halt(events.Finished())

    def on_error(self, error: Exception) -> NoReturn:
        self._channel.halt(events.Broken(traceback_text(error)))


def _paths_in(frames: list[FrameType]) -> Iterator[str]:
    """All that may be a path among the running code's strings, or in a variable that one names."""
    for text in _strings_in(frames):
        word = os.environ.get(text, text).rpartition("=")[2]
        if "/" in word or word.startswith("."):  # any other lies in the working folder's listing
            yield os.path.abspath(os.path.expanduser(word))  # noqa: PTH100, PTH111


def _strings_in(frames: list[FrameType]) -> Iterator[str]:
    """Nearest first. This calls none of the script's code."""
    ahead: deque[Any] = deque(sys.argv)
    for frame in frames:
        if not is_plumbing(module := module_of(frame)) and package(module) != "trainmem":
            ahead += [frame.f_code, *frame.f_locals.values(), *frame.f_globals.values()]
    seen: set[int] = set()
    while ahead and len(seen) < _MOST_OBJECTS:
        value = ahead.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if issubclass(kind, str | PurePath):
            text = str.__str__(value) if issubclass(kind, str) else PurePath.__str__(value)
            if len(text) < _LONGEST_PATH and text.isprintable():
                yield text
        elif kind is CodeType:
            ahead += value.co_consts
        elif not issubclass(kind, type | ModuleType | FunctionType):
            ahead += gc.get_referents(value)[:_MOST_IN_ONE]
