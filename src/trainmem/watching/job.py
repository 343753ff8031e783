"""Watch one process of a job. It never waits for another rank, unless `strict` asks for that."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from trainmem import privacy
from trainmem.observe.compat.compiling import UncompiledPatches
from trainmem.observe.compat.fsdp import as_sharded
from trainmem.observe.compat.pytorch import is_in_functional_transform
from trainmem.observe.discovery.live import Live, surveyed
from trainmem.observe.listener import Listener
from trainmem.observe.observer import Observer
from trainmem.observe.tracking.passes import data_in
from trainmem.observe.tracking.records import UpdateRecord
from trainmem.privacy import error_text
from trainmem.records import log
from trainmem.records.settings import rates_of, settings_of
from trainmem.state.checksums import checksum
from trainmem.state.inventory import Inventory, kind_of
from trainmem.state.optimizers import held_parameters
from trainmem.state.ranks import rank_and_count
from trainmem.state.rng import GeneratorAdapter, global_generators
from trainmem.watching import STRICT_STATUS
from trainmem.watching.comparing import Resume, judge
from trainmem.watching.hooks import Hooks
from trainmem.watching.next_pass import NextPass
from trainmem.watching.rows import Sampler
from trainmem.watching.saves import Saves
from trainmem.watching.store import Store, View
from trainmem.watching.verdicts import Outcome
from trainmem.watching.views import Viewer, mark_what_moved, weights_checksum

_STRICT_WAIT = 60  # seconds for the other ranks' verdicts
_MOST_NOTED = 100  # files and generator states of one load


class Watch(Listener):
    def __init__(self, record: Path, *, strict: bool) -> None:
        self.record = record
        self.strict = strict
        self.observer = Observer(self, None, passes=False)
        patches = self.observer.patches
        assert isinstance(patches, UncompiledPatches)
        self._hooks = Hooks(self, patches, self._safely)
        self._next_pass = NextPass(
            patches, self._on_pass, lambda *set_: self._safely(self.on_generator_set, *set_)
        )
        self._sampler = Sampler()
        self._saves: Saves | None = None  # from the first update on
        self._resume = Resume(View([], [], []), "", 1, {}, {})
        self._has_viewed = False  # since the last save or load
        self._has_loaded = False
        self._fresh: dict[str, str] = {}
        self._settings: dict[str, Any] = {}
        self._start = 0
        self._first_step = 0  # updates before this process
        self._passes = 0  # backward, since the first step of the last update
        self._is_accumulating = False  # a backward pass came after the last step of any optimizer
        self._untold: Store | None = None

    def attach(self) -> None:
        self.observer.attach()
        self._hooks.install()
        self._next_pass.is_waiting = True

    def _safely(self, function: Callable[..., Any], *args: Any) -> None:
        thread = self.observer.thread
        if not (thread.finished or thread.nesting.in_observer):
            with thread.unobserved():
                function(*args)

    def on_error(self, error: Exception) -> None:
        say([f"Watching has stopped, and the job goes on: {error_text(error)}"])

    @property
    def _is_training_thread(self) -> bool:
        return self.observer.thread.is_current()

    @property
    def _step(self) -> int:
        return self._first_step + self.observer.updates.count

    # Before the first update

    def on_optimizer_built(self) -> None:
        if self._saves is None and self._is_training_thread:
            self._await_pass()

    def on_loading(self, source: str | None) -> None:
        if self._saves is None and self._is_training_thread and not self._passes:
            self._has_loaded = True
            self._resume.has_reseeded = False
            source = privacy.masked_data(source)  # as a save's files are stored
            if source and source not in self._resume.files:
                self._resume.files = [*self._resume.files[-_MOST_NOTED:], source]
            self._await_pass()

    def on_generator_set(self, generator: Any, is_seeded: bool) -> None:
        if self._saves or not (generator is np.random or kind_of(generator) == "generator"):
            return
        if is_seeded:  # a sampler seeds a generator of its own at every epoch
            self._resume.has_reseeded |= self._has_loaded and any(
                generator is each for each in global_generators().values()
            )
        else:
            (state,) = GeneratorAdapter(generator, "").read().values()
            self._resume.assigned = [*self._resume.assigned[-_MOST_NOTED:], checksum(state)]

    def on_loader_seed(self, *, is_drawn: bool) -> None:
        if self._saves and self._is_training_thread:
            self._sampler.look_at_generators(counts=not is_drawn)

    # The first pass after a save or a load

    def _await_pass(self) -> None:
        self._has_viewed = False
        self._next_pass.start()

    def _on_pass(self, module: nn.Module | None, inputs: Any) -> bool:
        """One in eval mode may be an evaluation, so a later one in training mode replaces it."""
        is_over = [self.observer.thread.finished]

        def look() -> None:
            if is_in_functional_transform():
                raise NotImplementedError("a model under torch.func can be audited, not watched")
            if module is None or any(weight.requires_grad for weight in module.parameters()):
                is_over[0] = module is None or module.training
                if is_over[0] or not self._has_viewed:
                    self._view_at_pass(inputs)

        self._safely(look)
        return is_over[0]

    def _view_at_pass(self, inputs: Any) -> None:
        self._has_viewed = True
        with as_sharded():
            live, view = self._view(inputs)
            view.batch = checksum(data) if (data := data_in(inputs)) else None
            if self._saves:
                self._saves.keep_pass(view)
                return
            self._resume.view = view
            self._resume.weights = weights_checksum(view)
            self._resume.samples, _ = self._sampler.read()
            self._sampler.drawn.clear()
            self._settings = _settings(live)

    def _view(self, inputs: Any = ()) -> tuple[Live, View]:
        live = surveyed(inputs)
        viewer = Viewer(
            live, self._sampler.averages, accumulating=self._is_accumulating or not self._saves
        )
        self._sampler.follow(live, viewer.is_broadcast)
        self._sampler.look_at_generators()
        view = viewer.view(self._hooks.loaders())
        if self._saves:
            mark_what_moved(view, self._resume.view, self._sampler.drawn, self._fresh)
        return live, view

    def before_backward(self, loss: Any) -> None:
        self._end_wait()
        self._passes += 1
        self._is_accumulating = True

    def on_start(self, record: UpdateRecord) -> None:
        self._end_wait()
        # Before the gradients' all-reduce, so that the other ranks find it at their first step.
        if not rank_and_count()[0]:
            self._begin(Store(self.record, 0))

    def _end_wait(self) -> None:
        if self._next_pass.is_waiting:
            self._next_pass.stop()
            if not self._has_viewed:
                self._view_at_pass(())

    # Each update

    def on_step(self, optimizer: Any, begins_update: bool) -> None:
        self._end_wait()
        self._is_accumulating = False
        if not begins_update:
            return
        self._passes = 0
        if self._untold:
            self._tell(self._untold, waits=False)
        with as_sharded():
            state, loss = self._sampler.read(self.observer.updates.record.losses)
        rates = rates_of(self._sampler.optimizers or [optimizer])
        row = {"loss": loss, "lr": rates, "state": {**state, "schedule:rates": checksum(rates)}}
        saves = self._saves or self._after_first_step(row, optimizer)
        log.append(
            saves.store.folder / log.STEPS, {"step": self._step, "start": self._start, **row}
        )

    def _begin(self, store: Store) -> None:
        store.folder.mkdir(parents=True, exist_ok=True)
        self._start = max(store.last_start() + 1, store.of_rank(0).last_start())
        start = {"format": log.FORMAT, "start": self._start, "before": {}, "watched": True}
        place = {"rank": store.rank, "ranks": rank_and_count()[1], "time": round(time.time())}
        log.append(store.folder / log.STARTS, {**start, **place, "settings": self._settings})

    def _after_first_step(self, row: dict[str, Any], optimizer: Any) -> Saves:
        rank, ranks = rank_and_count()
        store = Store(self.record, rank)
        if not self._start:
            self._begin(store)
        self._saves = Saves(store, self._start, ranks)
        self._resume.row = row
        self._resume.ranks = ranks
        verdict = judge(store, self._resume)
        if verdict.save:
            self._first_step = verdict.save.step
            earlier = store.view(verdict.save, "save")
            parts = earlier.parts if earlier else []
            self._fresh = {part.path: part.fresh for part in parts if part.fresh}
            self._sampler.drawn |= {p.path for p in parts if p.role == "generator" and p.has_moved}
        elif verdict.has_moments:
            # Some optimizers have state from the start, as Adagrad does.
            steps = _steps_before(optimizer)
            verdict.has_moments = self._has_loaded and steps != 0
            if verdict.has_moments and steps:
                self._first_step = steps
        if verdict.has_moments or store.saves() or store.of_rank(0).saves():
            store.keep_verdict(self._start, verdict)
            self._untold = store
            self._tell(store, waits=True)
        return self._saves

    def _tell(self, store: Store, *, waits: bool) -> None:
        """The last rank to have its verdict speaks for all, or else any at its next step."""
        ranks = self._resume.ranks
        deadline = time.monotonic() + (_STRICT_WAIT if self.strict and waits else 0)
        while len(verdicts := store.verdicts(self._start, ranks)) < ranks:
            if time.monotonic() >= deadline:
                break
            time.sleep(0.05)
        if waits and len(verdicts) < ranks and not self.strict:
            return
        self._untold = None
        outcome = Outcome(self._start, verdicts)
        ends = self.strict and outcome.restored == "no"
        if speaks := store.claim(self._start):
            say(
                [
                    *outcome.lines(),
                    *(["The job ends here, since the watch is strict."] if ends else []),
                ]
            )
        if ends:
            store.mark_ended(self._start)
            time.sleep(0 if speaks else 1)  # or the launcher may end the rank that speaks
            os._exit(STRICT_STATUS)  # an exception could be caught by a handler that saves

    # Saves

    def on_state_asked(self, *, of_optimizer: bool) -> None:
        if self._saves and self._is_training_thread:
            self._saves.on_state_asked(self._step, self._passes, of_optimizer, self._at_save)

    def on_hand_over(self) -> None:
        if self._saves and self._is_training_thread:
            self._saves.on_hand_over(self._step, self._passes, self._at_save)

    def on_writing(self, content: Any, destination: str | None) -> None:
        if self._saves and self._is_training_thread:
            weights = [p for each in self._sampler.optimizers for p in held_parameters(each)]
            self._saves.on_writing(self._step, self._passes, content, weights, self._at_save)
        if self._saves and self.observer.thread.in_this_process:
            self._saves.note_file(destination, self._step, self._passes, self._is_training_thread)

    def on_written(self) -> None:
        if self._saves and self.observer.thread.in_this_process:
            self._saves.on_written()

    def _at_save(self) -> View:
        with as_sharded():
            _, view = self._view()
        self._await_pass()
        return view


def say(lines: list[str]) -> None:
    """In one write, so that other ranks' output does not come between."""
    first, *rest = lines
    with suppress(OSError, ValueError):  # the log may be on the disk that is full
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        sys.stderr.write(
            "".join([f"trainmem: {first}\n", *(f"trainmem:   {line}\n" for line in rest)])
        )
        sys.stderr.flush()


def _settings(live: Live) -> dict[str, Any]:
    optimizers = [each for each in live.of_kind("optimizer").values() if held_parameters(each)]
    modules = list(live.of_kind("module").values())
    if not optimizers:
        return {}
    model = max(modules, key=lambda each: len(list(each.parameters())), default=nn.Module())
    schedulers = list(live.of_kind("scheduler").values())
    settings = settings_of(Inventory(model, optimizers, schedulers))
    return {name: value for name, value in settings.items() if len(repr(value)) <= 200}


def _steps_before(optimizer: Any) -> int | None:
    """By the optimizer's own count, if any, for a resume from a save that was not watched."""
    slots: Any = next(iter(getattr(optimizer, "state", {}).values()), {})
    counts = isinstance(slots, dict) and "step" in slots
    return max(0, int(slots["step"]) - 1) if counts else None
