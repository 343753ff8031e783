"""One rank's training under a watch: its starts, its rows and its saves, in their order."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainmem.observe.discovery.live import Live
from trainmem.observe.observer import Observer
from trainmem.observe.places import SavePoint
from trainmem.records.rows import Row, RowWriter
from trainmem.records.settings import settings_of
from trainmem.report.text import counted
from trainmem.state.fingerprint import Fingerprint
from trainmem.state.inventory import Inventory
from trainmem.state.modules import parameters_of
from trainmem.state.optimizers import held_parameters
from trainmem.watching.batches import Batch
from trainmem.watching.budget import FIRST_UPDATES, Budget
from trainmem.watching.disk import Disk
from trainmem.watching.generators import Generators
from trainmem.watching.loaders import Loaders
from trainmem.watching.loads import LoadNotes
from trainmem.watching.matching import loaded_save
from trainmem.watching.moments import LoaderPlace, Moment, weights_checksum
from trainmem.watching.resumes import has_moments
from trainmem.watching.rows import PendingRow, RowQueue, Sampler, rates_now
from trainmem.watching.saves import Saves
from trainmem.watching.signs import Signs, gradient_sample
from trainmem.watching.starts import Passes, ResumedUpdate, StartJudge
from trainmem.watching.store import RankStore, RankVerdict, SaveId, SaveNote
from trainmem.watching.survey import MOVING, RESTING, Survey
from trainmem.watching.telling import Teller, say

if TYPE_CHECKING:
    from trainmem.watching.events import Events

_MOST_ROW_BYTES = 2**25  # on the first rank, whose losses the report shows
_MOST_ROW_BYTES_ELSEWHERE = 2**22
_MOST_NAMED = 5  # objects, in the first line
_MOST_REREADINGS = 4  # some optimizers hide their gradients, so each pass looks like a warm-up
_PATIENCE = 5  # seconds for the disk or the device
_COST_INTERVAL = 60  # seconds
_LONGEST_WITHOUT_A_SAVE = 3600  # seconds
_NO_SAVE = (
    "No save has been seen, so a resume could not be checked. A save is seen by a call of "
    "state_dict, torch.save, safetensors, pickle.dump, numpy.savez or torch.distributed.checkpoint."
)


class RankRun:
    def __init__(
        self,
        record: Path,
        rank: int,
        ranks: int,
        observer: Observer,
        generators: Generators,
        *,
        strict: bool,
        allowed: Sequence[str],
        events: "Events | None",
    ) -> None:
        self._jumps = None if rank else events
        self._ranks = ranks
        self._allowed = allowed
        self._thread = observer.thread
        self._updates = observer.updates
        self._generators = generators
        self._store = RankStore(record, rank)
        self.folder = self._store.folder
        most_bytes = _MOST_ROW_BYTES_ELSEWHERE if rank else _MOST_ROW_BYTES
        self._writer = RowWriter(record, rank, ranks, most_bytes)
        self._disk = Disk()
        self._budget = Budget()
        self._sampler = Sampler()
        self._signs = Signs()
        self._rows = RowQueue(self._sampler, self._disk, self._on_row, self._write)
        self._survey = Survey(self._sampler, generators, self._budget)
        self._saves = Saves(
            self._store, ranks, self._disk, self._survey, self._updates, self._budget
        )
        self._teller = Teller(self._store, ranks, self._disk, strict=strict, events=events)
        self._start = 0
        self._first_start = 0  # of this process
        self._has_noted_the_start = False
        self._step_offset = 0  # from this process's count of updates to the job's
        self._sampled_until = 0  # the last step of those that are all sampled
        self._resting: Fingerprint | None = None
        self._first_resting: Fingerprint | None = None  # before a pass that looked like a warm-up
        self._is_a_start = False
        self._passes = Passes()
        self._settings: dict[str, Any] = {}
        self._current: StartJudge | None = None
        self._earlier_cost = self._store.cost()
        self._seconds_at_start = 0.0
        self._cost_is_due = 0.0
        self._has_said_no_save = bool(rank)

    @property
    def _step(self) -> int:
        return self._step_offset + self._updates.count

    @property
    def awaits_an_update(self) -> bool:
        return self._saves.awaited is not None

    @property
    def samples_the_next_update(self) -> bool:
        return self._samples(self._step + 1)

    def _samples(self, step: int) -> bool:
        return step <= self._sampled_until or self._budget.samples(step)

    @property
    def has_read_resting_state(self) -> bool:
        return self._resting is not None

    # The first update after a load or a save

    def number_the_start(self) -> None:
        self._start = self._first_start = self._store.last_start() + 1

    def forget_resting_state(self) -> None:
        self._resting = self._first_resting = None

    def read_resting_state(self, *, is_a_start: bool) -> None:
        """At the update's first backward pass."""
        if self._resting is not None:
            return
        self._is_a_start = is_a_start
        if not is_a_start:
            self._resting = self._saves.resting_state()
            return
        live = self._survey.search(is_a_start=True)
        self._resting = self._survey.entries(live, RESTING)
        self._settings = _settings(live)
        # Before the gradients' all-reduce, so that the other ranks find it at their first step.
        if not self._store.rank and not self._has_noted_the_start:
            self._note_the_start()

    def see_pass(self, loss: Any) -> None:
        """Of a start's first update."""
        earlier_passes = len(self._updates.record.losses)
        self._passes.see(loss, self._updates.built, earlier_passes)
        if 0 < self._passes.warm_ups == earlier_passes <= _MOST_REREADINGS:
            self._first_resting = self._first_resting or self._resting
            self._resting = None  # the script may have set its state since that warm-up

    def _note_the_start(self) -> None:
        self._has_noted_the_start = True
        about = {"watched": True, "time": round(time.time())}
        self._disk.submit(self._writer.begin, self._start, self._settings, **about)
        self._disk.wait(_PATIENCE)

    def finish_awaited_update(
        self, optimizer: Any, load: LoadNotes, loaders: Loaders, batch: Batch
    ) -> None:
        """After its step."""
        if self._resting is None:
            self.read_resting_state(is_a_start=True)
        resting = self._as_loaded()
        self.forget_resting_state()
        live = self._survey.recall()
        now = self._survey.moment(live, resting | self._survey.entries(live, MOVING))
        now.loader = loaders.place()
        now.batch = batch.checksums()
        if self._is_a_start:
            self._saves.awaited = None
            self._begin_start(optimizer, live, now, load, loaders.feeding_loader, batch)
        else:
            self._saves.keep_update(now)
            self.add_row(optimizer, batch, is_sampled=True)

    def _as_loaded(self) -> Fingerprint:
        """A first pass may also serve to move the weights for a second one, as SAM's does."""
        first, last = self._first_resting, self._resting or {}
        if not first or weights_checksum(first) == weights_checksum(last):
            return last
        saved = {note.weights for note in self._known_saves().values()}
        return (
            first
            if weights_checksum(first) in saved and weights_checksum(last) not in saved
            else last
        )

    def _known_saves(self) -> dict[SaveId, SaveNote]:
        return {**self._store.of_rank(0).saves(), **self._store.saves()}

    def _begin_start(
        self, optimizer: Any, live: Live, now: Moment, load: LoadNotes, loader: Any, batch: Batch
    ) -> None:
        is_first = self._updates.count == 1
        self._signs.follow(live)
        self._rows.flush(_PATIENCE)
        self._disk.wait(_PATIENCE)
        saves = self._known_saves()
        has_weights = any(key.carrier == "weights" for key in now.entries)
        save = loaded_save(self._store, saves, now, load.files) if has_weights else None
        is_rollback = save is not None and not is_first and save.start >= self._first_start
        if not (is_first or self._is_worth_judging(save, now, optimizer, is_rollback)):
            self.add_row(optimizer, batch)
            return
        if self._current:
            self._current.finish()
        self._number(is_first, save.step if save else None)
        start = self._current = StartJudge(
            self._start,
            RankVerdict(self._ranks, allowed=list(self._allowed)),
            self._teller,
            is_rollback,
        )
        earlier = None
        if save is None:
            steps = start.judge_without_a_save(optimizer, now, load, has_saves=bool(saves))
            self._step_offset = steps - 1 if steps else self._step_offset
            self.add_row(optimizer, batch)
        else:
            self.add_row(optimizer, batch)
            self._rows.flush(_PATIENCE)
            update = ResumedUpdate(
                live, now, load, loader, self._updates.record.losses, self._passes
            )
            earlier = start.judge(self._store, saves, save, update, self._settings)
        self._saves.begin(self._start, saves[save].training if save else None, now)
        self._survey.begin(live, now.entries, earlier)
        watching = _described(live) if is_first else None
        start.tell(watching)
        self._check_the_disk()

    def _is_worth_judging(
        self, save: SaveId | None, now: Moment, optimizer: Any, is_rollback: bool
    ) -> bool:
        """Of a load after training has begun. A further stage takes only the weights."""
        if save is None or not is_rollback:
            return save is not None
        is_a_further_stage = not (self._saves.was_saved(optimizer) or has_moments(now.entries))
        return not is_a_further_stage and (save.start, save.step) != (self._start, self._step - 1)

    def _number(self, is_first: bool, saved_step: int | None) -> None:
        if not is_first:
            self._start += 1
            self._note_the_start()
        elif self._store.rank:
            self._start = max(self._start, self._store.of_rank(0).last_start())
            self._first_start = self._start
            self._note_the_start()
        if saved_step is not None:
            self._step_offset = saved_step + 1 - self._updates.count
        self._sampled_until = self._step + FIRST_UPDATES

    # Each update

    def add_row(self, optimizer: Any, batch: Batch, *, is_sampled: bool = False) -> None:
        step = self._step
        budget = self._budget
        budget.cost.updates += 1
        if budget.cost.updates <= 2:  # the budget is for the job, and not for its start-up
            budget.begin()
            self._seconds_at_start = self._thread.seconds_so_far()
        reading = PendingRow(step, self._start, self._updates.record.losses, rates_now(optimizer))
        reading.indices = batch.indices
        reading.signs = self._signs.read(optimizer, self._updates.loss_scale, batch.epoch)
        if step <= self._sampled_until or budget.reads_gradients(step):
            began = time.perf_counter()
            reading.gradients = gradient_sample(optimizer)
            budget.has_read_gradients(2 * (time.perf_counter() - began))  # with its sums, later
        if not (is_sampled or self._samples(step)):
            self._rows.add(reading)
            return
        began = time.perf_counter()
        others = [other for other in self._updates.optimizers if other is not optimizer]
        self._sampler.fill(reading, [optimizer, *others])
        reading.batch = batch.samples()
        reading.generators = self._generators.checksums(of_all=self._updates.count == 1)
        self._rows.add(reading)
        budget.sampled(time.perf_counter() - began + batch.seconds)
        self._check_the_disk()
        if not budget.cost.saves and budget.job_seconds > _LONGEST_WITHOUT_A_SAVE:
            self._say_no_save()

    def _check_the_disk(self) -> None:
        if self._disk.error:
            raise self._disk.error

    def _write(self, rows: list[Row]) -> None:
        self._writer.write(rows)
        if self._jumps:
            self._jumps.see(rows)

    def _on_row(self, row: Row) -> None:
        if self._current:
            self._current.see(row)

    # Saves, and the end

    def before_save(self, point: SavePoint, is_whole: bool, loader: LoaderPlace | None) -> None:
        """A fingerprint is on the disk before the save's first byte, so no kill comes between."""
        self._rows.flush(_PATIENCE)
        self._teller.before_save()
        self._resting = None
        self._saves.keep(point, self._step_offset + point.update, is_whole, loader)
        if self._saves.awaited and not self._budget.affords_a_second_fingerprint(self._seconds):
            self._budget.cost.unfollowed_saves += 1
            self._saves.awaited = None
        if time.monotonic() > self._cost_is_due:
            self._keep_cost()
        self._disk.wait(_PATIENCE)
        self._check_the_disk()

    def after_save(self, point: SavePoint, name: str | None) -> None:
        self._saves.note_written(point, name)
        if self._thread.is_current():  # the job may be killed at once
            self._disk.wait(_PATIENCE)

    @property
    def _seconds(self) -> float:
        """That watching has taken since the first update."""
        return self._thread.seconds_so_far() - self._seconds_at_start + self._disk.seconds

    def _keep_cost(self) -> None:
        self._cost_is_due = time.monotonic() + _COST_INTERVAL
        cost = replace(
            self._budget.cost, seconds=self._seconds, job_seconds=self._budget.job_seconds
        )
        self._disk.submit(self._store.keep_cost, self._earlier_cost + cost)

    def _say_no_save(self) -> None:
        if not self._has_said_no_save:
            self._has_said_no_save = True
            say(_NO_SAVE)

    def finish(self) -> None:
        if self._updates.count:
            self._rows.flush(1)
            if self._jumps:
                self._disk.submit(self._jumps.look)
            self._keep_cost()
            if self._current:
                self._current.finish()
            self._teller.finish()
            if not (self._budget.cost.saves or (self._current and self._current.verdict.save)):
                self._say_no_save()
        elif not (self._store.rank or self._has_noted_the_start):
            self._note_the_start()
        self._disk.wait(_PATIENCE)
        self._check_the_disk()

    def close(self) -> None:
        self._disk.close()


def _described(live: Live) -> str:
    modules = live.of_kind("module").items()
    paths = [path for path, module in modules if parameters_of(module)]
    paths += [*live.of_kind("optimizer"), *live.of_kind("scheduler")]
    others = len(live.layout.entries) - len(paths[:_MOST_NAMED])
    return f"{', '.join(paths[:_MOST_NAMED]) or 'no model'} and {counted(others, 'other value')}"


def _settings(live: Live) -> dict[str, Any]:
    optimizers = list(filter(held_parameters, live.of_kind("optimizer").values()))
    if not optimizers:
        return {}
    modules = live.of_kind("module").values()
    model = max(modules, key=lambda module: len(parameters_of(module)), default=nn.Module())
    schedulers = list(live.of_kind("scheduler").values())
    settings = settings_of(Inventory(model, optimizers, schedulers))
    if (device := held_parameters(optimizers[0])[0].device).type == "cuda":
        settings["gpu"] = torch.cuda.get_device_name(device)
    return {name: value for name, value in settings.items() if len(repr(value)) <= 200}
