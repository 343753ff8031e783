"""Find a job's state, and take its fingerprint at a save and at the update after one."""

import time
import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor

from trainmem.observe.compat.pytorch import writes_to_buffers
from trainmem.observe.discovery import caches
from trainmem.observe.discovery.access_paths import MISSING, Scope, label, variables
from trainmem.observe.discovery.idle_globals import IdleGlobals
from trainmem.observe.discovery.layout import Layout, survey
from trainmem.observe.discovery.live import Live
from trainmem.observe.discovery.walk import LayoutEntry
from trainmem.observe.fingerprint import take
from trainmem.state.carriers import ORDER, TABLE
from trainmem.state.fingerprint import Entry, Fingerprint
from trainmem.state.optimizers import with_modes
from trainmem.state.ranks import rank_and_count
from trainmem.watching.budget import Budget
from trainmem.watching.generators import Generators
from trainmem.watching.landmarks import advance_of, landmark_of
from trainmem.watching.moments import Moment, Names
from trainmem.watching.rows import Sampler

# What rests is read before an update's first backward pass, and the rest after its step. A pass
# that only warms the model up moves none of the first, and does not count for the second.
RESTING = tuple(carrier for carrier in ORDER if TABLE[carrier].rests)
MOVING = tuple(carrier for carrier in ORDER if not TABLE[carrier].rests)
_SCALARS = (bool, int, float, str, type(None))
_MOST_LABELS = 8
_MOST_VARIABLES = 5000  # the script's own come first


class Survey:
    """It keeps only where the state was, and no live object."""

    def __init__(self, sampler: Sampler, generators: Generators, budget: Budget) -> None:
        self._sampler = sampler
        self._generators = generators
        self._budget = budget
        self._layout = Layout([])
        self._idle_globals = IdleGlobals()
        self._names: dict[str, Names] = {}
        self._bound: set[tuple[str, str, int]] = set()  # the variables that searches have met
        self._suspended: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._suspended_count = 0  # when they were last sought
        self._first: Fingerprint | None = None  # of this start's first update
        self._fresh: dict[str, str] = {}
        self._scalars: dict[str, tuple[Any, Entry]] = {}  # by path, as they were last read
        self._shapes: caches.Shapes = {}

    # Where the state is

    def search(self, *, is_a_start: bool = False) -> Live:
        """At a start it finds the idle globals too, since the loaded save may have some."""
        began = time.perf_counter()
        if is_a_start:
            self._idle_globals = IdleGlobals()
        # To find suspended generators anew goes through every object of the process.
        have_ended = len(self._suspended) < self._suspended_count
        seeks_them = is_a_start or (have_ended and self._budget.affords_a_search)
        scope = Scope(is_light=True, suspended=None if seeks_them else dict(self._suspended))
        scope.idle_globals = self._idle_globals
        layout = survey(scope)
        layout.entries = _worth_watching(layout)
        self._layout = layout
        self._scalars = {}
        self._bound |= _bound_variables(scope)
        self._suspended = weakref.WeakValueDictionary(scope.suspended)
        if seeks_them:
            self._suspended_count = len(scope.suspended)
        self._names = {}
        for entry in layout.entries:
            others = entry.access_paths[:_MOST_LABELS] if len(entry.access_paths) > 1 else ()
            labels = dict.fromkeys([entry.path, *map(label, others)])
            self._names[entry.path] = Names(entry.type_name, list(labels), entry.kind)
        live = Live(layout, scope)
        self._sampler.follow(live)
        self._generators.follow(live)
        self._budget.searched(time.perf_counter() - began, is_start_up=self._first is None)
        return live

    def recall(self) -> Live:
        """The state at the places where the last search found it."""
        return Live(self._layout, Scope(is_light=True, suspended=dict(self._suspended)))

    def search_if_affordable(self) -> Live:
        """It is never left out at a first save, or where the script has plainly made something."""
        is_first = not self._budget.cost.searched_saves
        if not (is_first or self._budget.affords_a_search or self._has_new_objects()):
            return self.recall()
        self._budget.cost.searched_saves += 1
        return self.search()

    def _has_new_objects(self) -> bool:
        scope = Scope(is_light=True, suspended={})
        if not _bound_variables(scope) <= self._bound:
            return True
        empty = (entry for entry in self._layout.entries if entry.type_name == "NoneType")
        return any(
            hasattr(type(scope.get(entry.access_paths[0])), "__weakref__") for entry in empty
        )

    # Fingerprints

    def begin(self, live: Live, first: Fingerprint, saved: Moment | None) -> None:
        """What had moved before the save that this start has loaded has still moved."""
        if self._first is None:
            self._generators.drawn.clear()  # what has drawn so far is the script's set-up
        self._shapes = caches.unsaved_shapes(live)
        self._first = dict(first)
        self._scalars = {}
        self._fresh = {
            key.path: entry.checksum for key, entry in first.items() if key.carrier in MOVING
        }
        if saved is None:
            return
        self._fresh = saved.fresh
        for key in (key for key, entry in saved.entries.items() if entry.moved):
            self._first.pop(key, None)
            if key.carrier == "rng":
                self._generators.drawn.add(key.owner)

    def entries(self, live: Live, carriers: Collection[str]) -> Fingerprint:
        if "buffers" in carriers and self._first is not None:
            live.layout.grown = caches.grown_since(self._shapes, live)
        entries = self._take(live, carriers)
        if "rng" in carriers:
            self._generators.look()
        is_first_rank = not rank_and_count()[0]
        for key, entry in list(entries.items()):
            if key.carrier == "rng":
                entries[key] = entry._replace(moved=key.owner in self._generators.drawn)
            elif key.carrier == "buffers" and entry.spread == "replicated" and not is_first_rank:
                del entries[key]  # the first rank's replace them before they are read
        return entries

    def _take(self, live: Live, carriers: Collection[str]) -> Fingerprint:
        """Most variables are settings, and still the very object that was read before."""
        if "other" not in carriers:
            return take(live, self._first, self._sampler.averages, carriers)
        variables = live.variables
        values = {path: live.scope.get(entry.access_paths[0]) for path, entry in variables.items()}
        unchanged = {
            path: (value, entry)
            for path, (value, entry) in self._scalars.items()
            if values.get(path, MISSING) is value
        }
        live.variables = {path: variables[path] for path in variables if path not in unchanged}
        entries = take(live, self._first, self._sampler.averages, carriers)
        live.variables = variables
        entries |= {entry.key: entry for _, entry in unchanged.values()}
        if self._first is not None:
            self._scalars = {
                key.owner: (values[key.owner], entry)
                for key, entry in entries.items()
                if key.owner in values and type(values[key.owner]) in _SCALARS
            }
        return entries

    def moment(self, live: Live, entries: Fingerprint) -> Moment:
        stopped = (left for left in live.layout.passed_over if left.reason == "too many objects")
        modules = live.of_kind("module").items()
        return Moment(
            entries,
            self._names,
            swaps_weights=any(map(with_modes, live.of_kind("optimizer").values())),
            writes={path: sum(writes_to_buffers(module).values()) for path, module in modules},
            is_partial=any(left.users for left in stopped),
        )

    def at_save(self, carriers: Collection[str], *, searches: bool) -> Moment:
        live = self.search_if_affordable() if searches else self.recall()
        moment = self.moment(live, self.entries(live, carriers))
        moved = (key.path for key, entry in moment.entries.items() if entry.moved)
        moment.fresh = {path: self._fresh[path] for path in moved if path in self._fresh}
        for name, state in self._generators.look().items():
            if name in self._generators.drawn and (landmark := landmark_of(state)) is not None:
                moment.landmarks[name] = landmark
        return moment

    def advances(self, landmarks: dict[str, int]) -> dict[str, int]:
        states = self._generators.look()
        counts = {
            name: advance_of(landmarks[name], states[name])
            for name in landmarks.keys() & states.keys()
        }
        return {name: count for name, count in counts.items() if count is not None}


def _worth_watching(layout: Layout) -> list[LayoutEntry]:
    """An installed framework has thousands of values, none of which the user could act on."""
    copies = [entry for entry in layout.entries if entry.path in layout.weight_copies]
    beside_copies = {path[:-1] for entry in copies for path in entry.access_paths}
    kept = []
    room = _MOST_VARIABLES
    for entry in layout.entries:
        if entry.kind != "variable" or entry.path in layout.weight_copies:
            kept.append(entry)
        elif entry.users and room:
            kept.append(entry)
            room -= 1
        elif entry.type_name == "int" and entry.access_paths[0][:-1] in beside_copies:
            kept.append(entry)
    return kept


def _bound_variables(scope: Scope) -> set[tuple[str, str, int]]:
    """The root, the name and the type of each variable in the user's running code."""
    return {
        (root, name, id(Tensor if issubclass(type(value), Tensor) else type(value)))
        for root, holder in scope.roots.items()
        if scope.is_users(root.partition(":")[0])
        for name, value in list(variables(holder).items())
    }
