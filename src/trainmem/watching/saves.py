"""Keep the fingerprints of each save: one at the save itself, and one of the update after it."""

import weakref
from dataclasses import replace
from typing import Any

from trainmem.observe.places import SavePoint
from trainmem.observe.tracking.updates import UpdateTracker
from trainmem.records.samples import slots_sample, weights_sample
from trainmem.state.carriers import ORDER
from trainmem.state.checksums import checksum
from trainmem.state.fingerprint import Fingerprint
from trainmem.watching.budget import Budget
from trainmem.watching.disk import Disk
from trainmem.watching.habits import saving_lines
from trainmem.watching.moments import LoaderPlace, Moment, weights_checksum
from trainmem.watching.store import RankStore, SaveId, SaveNote
from trainmem.watching.survey import RESTING, Survey

_LARGE = ("weights", "optimizer")
_MOST_FILES = 20  # whose names are kept, of one save
_MOST_UNDER_WAY = 8  # saves that other threads may still be writing


class Saves:
    def __init__(
        self,
        store: RankStore,
        ranks: int,
        disk: Disk,
        survey: Survey,
        updates: UpdateTracker,
        budget: Budget,
    ) -> None:
        self._store = store
        self._ranks = ranks
        self._disk = disk
        self._survey = survey
        self._updates = updates
        self._budget = budget
        self._start = 0
        self._training = ""
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_saved = False  # in this start
        self._recent: dict[SavePoint, SaveNote] = {}
        self.awaited: SaveId | None = None  # the save whose next update is still to come
        self._large: Fingerprint = {}  # the weights and moments at that save
        self._samples: tuple[str, str] | None = None  # checksums of a few of each
        self._landmarks: dict[str, int] = {}
        self._has_gradients = False
        self._first_writes: tuple[int, dict[str, int]] = (0, {})  # with this start's first update

    def begin(self, start: int, training: str | None, first: Moment) -> None:
        """`training` is that of the save that was loaded, if one was."""
        self._start = start
        self._training = str(start) if training is None else training
        self._has_saved = False
        self._first_writes = (self._updates.count, first.writes)

    def _usual_writes(self, moment: Moment, update: int) -> dict[str, float]:
        first, writes = self._first_writes
        shared = writes.keys() & moment.writes.keys() if update > first else ()
        return {path: (moment.writes[path] - writes[path]) / (update - first) for path in shared}

    def was_saved(self, optimizer: Any) -> bool:
        return id(optimizer) in self._optimizers

    def keep(self, point: SavePoint, step: int, is_whole: bool, loader: LoaderPlace | None) -> None:
        optimizers = self._updates.optimizers
        self._budget.cost.saves += point not in self._recent
        if self._has_saved and not any(map(self.was_saved, optimizers)):
            self._training = f"{self._start}-{step}"  # the next one of a sweep
        self._has_saved = True
        self._optimizers.update((id(optimizer), optimizer) for optimizer in optimizers)
        self._has_gradients = self._updates.is_accumulating
        moment = self._moment_at(point, optimizers)
        moment.loader = loader
        moment.usual_writes = self._usual_writes(moment, point.update)
        moment.lines = saving_lines()
        self._landmarks = moment.landmarks
        self.awaited = SaveId(self._start, step, point.passes if self._has_gradients else 0)
        weights = weights_checksum(moment.entries)
        saved = SaveNote(self.awaited, self._ranks, weights, is_whole, training=self._training)
        if earlier := self._recent.pop(point, None):
            saved.files = earlier.files
            saved.is_written = earlier.is_written and earlier.is_whole
        self._recent = dict([*self._recent.items(), (point, saved)][-_MOST_UNDER_WAY:])
        self._disk.submit(self._store.keep_moment, saved.id, "save", moment)
        self._disk.submit(self._store.note, replace(saved))

    def _moment_at(self, point: SavePoint, optimizers: list[Any]) -> Moment:
        """A second save before the next update has the weights and moments of the first."""
        samples = checksum(weights_sample(optimizers)), checksum(slots_sample(optimizers))
        is_known = point in self._recent and samples == self._samples
        # Gradients that no later backward pass adds to are spent.
        left_out = set() if self._has_gradients else {"gradients"}
        known = self._large if is_known else {}
        left_out |= {key.carrier for key in known}
        moment = self._survey.at_save(set(ORDER) - left_out, searches=not is_known)
        moment.entries |= known
        self._large = {key: entry for key, entry in moment.entries.items() if key.carrier in _LARGE}
        self._samples = None if moment.swaps_weights else samples
        return moment

    def note_written(self, point: SavePoint, name: str | None) -> None:
        saved = self._recent.get(point)
        if saved is None:
            return
        is_new = name and name not in saved.files and len(saved.files) < _MOST_FILES
        if is_new or not saved.is_written:
            saved.is_written = True
            saved.files = [*saved.files, name] if name and is_new else saved.files
            self._disk.submit(self._store.note, replace(saved))

    def resting_state(self) -> Fingerprint:
        """At the next backward pass. The moments are most of it, and seldom need reading again."""
        carriers = set(RESTING) if self._has_gradients else set(RESTING) - {"gradients"}
        live = self._survey.recall()
        if (
            not self._samples
            or checksum(slots_sample(self._updates.optimizers)) != self._samples[1]
        ):
            return self._survey.entries(live, carriers)
        slots = {key: entry for key, entry in self._large.items() if key.carrier == "optimizer"}
        return slots | self._survey.entries(live, carriers - {"optimizer"})

    def keep_update(self, moment: Moment) -> None:
        if self.awaited:
            moment.advances = self._survey.advances(self._landmarks)
            self._disk.submit(self._store.keep_moment, self.awaited, "update", moment)
        self.awaited = None
        self._large = {}
