"""What would each suspect do in the rest of the run, beyond the compared updates?"""

import ast
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainmem.audit.inside.actions.describe import described, resumed_value
from trainmem.launch.process.channel import Channel
from trainmem.launch.process.store import Snapshot
from trainmem.launch.suspect import BATCH_IN_HAND, Suspect
from trainmem.observe import frameworks
from trainmem.observe.discovery.access_paths import AccessPath
from trainmem.observe.discovery.frames import is_local
from trainmem.observe.discovery.kinds import kind_of
from trainmem.observe.discovery.live import DEVICE_GENERATOR, Live, global_adapters
from trainmem.observe.flow import source
from trainmem.observe.flow.future import Future, Mark
from trainmem.observe.flow.statements import Interpreter
from trainmem.observe.places import Reach
from trainmem.privacy import error_text, traceback_text
from trainmem.state.carriers import Key
from trainmem.state.compare import relative_distance
from trainmem.stats.tolerances import ROUNDING

_STARTS = (None, -1, 0, 1)  # what a position holds in a run that has not resumed
_DAY = 86_400  # seconds; a number this near to a clock's reading is taken for one
_STORED = ("weights", "buffers", "average")


class Outlook:
    """`loader` is the one that feeds training, if any."""

    def __init__(self, live: Live, snapshot: Snapshot, loader: Any, channel: Channel) -> None:
        self._live = live
        self._snapshot = snapshot
        self._loader = loader
        self._channel = channel
        self._log = channel.log
        self._values = live.read()
        self._unmoved = snapshot.unmoved

    @property
    def _grown(self) -> list[str]:
        return [f"{owner}.{name}" for owner, name in self._live.layout.grown]

    def _future(self) -> Future:
        unmoved = {key.owner for key in self._unmoved}
        moving = [
            access_path
            for path, variable in self._live.variables.items()
            if path not in unmoved
            for access_path in variable.access_paths
        ]
        return Future(self._live, moving, self._loader)

    def _follow(self, future: Future, marks: list[Mark]) -> Interpreter | None:
        try:
            for mark in marks:
                future.mark(mark)
            return future.follow()
        except Exception as error:  # the comparison of the runs does not depend on this
            self._log(traceback_text(error))
            self._channel.note(
                "The script's source could not be followed, to see what it reads after the "
                f"compared updates: {error_text(error)}"
            )
            return None

    def of(self, suspects: list[Suspect], keys: Mapping[str, list[Key]]) -> list[Suspect]:
        """The same suspects, each with what it reaches."""
        marks = {s.name: mark for s in suspects if (mark := self._mark(s, keys[s.name]))}
        attributes = [mark for suspect in suspects for mark in self._attribute_marks(suspect)]
        if not (marks or attributes):
            return suspects
        flow = self._follow(self._future(), [*marks.values(), *attributes])
        unread = {mark.label for mark in attributes if flow and mark.label not in flow.reached}
        suspects = [
            replace(s, parts=[part for part in s.parts if f"{s.name}.{part}" not in unread])
            for s in suspects
        ]
        return [
            self._with_reach(s, flow, keys[s.name][0]) if s.name in marks else s for s in suspects
        ]

    def _with_reach(self, suspect: Suspect, flow: Interpreter | None, key: Key) -> Suspect:
        name = suspect.name
        if flow is None:
            in_doubt = suspect.users and not suspect.constant
            return replace(suspect, reach=Reach("unknown", None) if in_doubt else None)
        facts = ("looked_up", "filled", "updated", "overwritten", "saved")
        self._log(f"{suspect.path} is {[fact for fact in facts if name in getattr(flow, fact)]}.")
        is_empty = self._values.get(key) is None or isinstance(self._values[key], dict)
        is_sought = is_empty and name in flow.looked_up
        # Beside a buffer that grows on demand, a number says how far it has grown.
        is_size = any(f"{path}.".startswith(f"{suspect.parent}.") for path in self._grown)
        if (is_sought or (suspect.parent and is_size)) and name in flow.filled - flow.updated:
            self._log(f"{suspect.path} is a cache, which is filled again as it was.")
            return suspect
        return replace(suspect, reach=flow.reached.get(name), overwritten=name in flow.overwritten)

    def _mark(self, suspect: Suspect, keys: list[Key]) -> Mark | None:
        key = keys[0]
        if suspect.name == BATCH_IN_HAND:
            return None
        if key.owner not in self._live.variables:
            return self._object_mark(suspect.name, keys)
        right = self._snapshot.values[key]
        resumed = resumed_value(key, self._live, right, self._values)
        # One name may lead to the loaded checkpoint's stale copy, while another is right.
        access_paths = self._live.paths_that_differ(key.owner, right)
        is_rounding = (relative_distance(right, resumed) or 1) < ROUNDING and type(right) is not int
        is_setting = suspect.constant and suspect.form == "text"  # such as a path or a run's name
        if is_setting or _is_clock(right, resumed) or (is_rounding and not suspect.carrier):
            return None
        if all(self._is_inside(path, suspect.constant) for path in access_paths):
            return None
        counts = type(right) is int and type(resumed) is int
        starts = isinstance(right, int | None) and right in _STARTS
        # If the reference is itself a resumed run, its position is that of its own checkpoint.
        starts |= counts and right < resumed and self._is_a_counters_value(resumed)
        return Mark(
            suspect.name,
            access_paths,
            offset=resumed - right if counts else None,
            is_position=suspect.constant and starts,
            is_copy=key.carrier == "average",
        )

    def _attribute_marks(self, suspect: Suspect) -> list[Mark]:
        """An optimizer of the user's own may count its calls, for instance, only to print them."""
        entries = {entry.path: entry for entry in self._live.layout.of_kind("optimizer")}
        optimizer = self._live.objects.get(suspect.owner)
        if suspect.owner not in entries or not is_local(type(optimizer).__module__):
            return []
        starts = entries[suspect.owner].access_paths
        return [
            Mark(f"{suspect.name}.{part}", [(*start, ("attribute", part)) for start in starts])
            for part in suspect.parts
            if part
        ]

    def _is_a_counters_value(self, number: int) -> bool:
        moving = (v for key, v in self._snapshot.values.items() if key not in self._unmoved)
        return any(type(value) is int and abs(value - number) <= 1 for value in moving)

    def _object_mark(self, name: str, keys: list[Key]) -> Mark | None:
        carrier, owner = keys[0][:2]
        if carrier == "rng":
            shared = global_adapters().get(owner)
            objects = [shared.generator if shared else self._live.objects[owner]]
            # The source does not say on which device torch draws.
            if owner == DEVICE_GENERATOR and keys[0] not in self._unmoved:
                objects.append(torch.default_generator)
            return Mark(name, objects=objects)
        module = self._live.objects.get(owner)
        if carrier not in _STORED or not isinstance(module, nn.Module):
            return None
        copies = [prefix for held, prefix in self._live.layout.copied_modules if held == owner]
        parts = [module.get_submodule(prefix) for prefix in copies] if carrier == "average" else []
        return Mark(name, objects=parts or [module], is_copy=True)

    def _is_inside(self, access_path: AccessPath, is_constant: bool) -> bool:
        """Is this a library's own affair, such as its count of batches in this process?

        So is a constant in any installed code, where it may be the path that was loaded.
        """
        scope = self._live.scope
        holders = [scope.get(access_path[:end]) for end in range(2, len(access_path))]
        if any(kind_of(holder) == "scheduler" for holder in holders):
            return False
        modules = [access_path[0].partition(":")[0], *(type(h).__module__ for h in holders)]
        packages = [m for m in modules if not (is_local(m) or frameworks.is_library(m))]
        if packages and (is_constant or any(map(scope.is_users, packages))):
            return True  # a package that is running is a framework
        return frameworks.is_bookkeeping(holders)

    def untested(self, differing: Mapping[str, list[Key]]) -> list[Suspect]:
        """State that had not moved by this save, moves later, acts, and is passed to no save.

        This resume gets it right only because it starts afresh.
        """
        moved = {key[:2] for key in self._snapshot.values.keys() - self._unmoved}
        keys: dict[str, list[Key]] = {}
        for key in self._snapshot.values:
            if key[:2] not in moved and (name := f"{key.carrier}:{key.owner}") not in differing:
                keys.setdefault(name, []).append(key)
        future = self._future()
        if not keys or self._follow(future, []) is None:
            return []
        marks = [mark for name in keys if (mark := self._later_mark(name, keys[name], future))]
        if not marks or (flow := self._follow(self._future(), marks)) is None:
            return []
        # A counter that is set back before each save has the same value at all of them.
        changed = flow.moved_by_a_save | flow.changed_in_place
        names = [mark.label for mark in marks if mark.label in changed - flow.saved]
        suspects = [described(n, keys[n], self._live, self._snapshot, self._values) for n in names]
        reaching = [self._with_reach(suspect, flow, keys[suspect.name][0]) for suspect in suspects]
        return [suspect for suspect in reaching if suspect.reach]

    def _later_mark(self, name: str, keys: list[Key], future: Future) -> Mark | None:
        variable = self._live.variables.get(keys[0].owner)
        if variable is None:
            return self._object_mark(name, keys)
        if not variable.users or any(self._is_inside(path, True) for path in variable.access_paths):
            return None
        if keys[0].carrier == "average":
            return Mark(name, variable.access_paths, is_copy=True)
        lines = future.lines_that_change(variable.access_paths)
        if lines and _starts_from_a_literal(variable.access_paths[0], lines, future):
            return Mark(name, variable.access_paths)
        return None


def _is_clock(*values: Any) -> bool:
    readings = (time.time(), time.monotonic(), time.perf_counter())
    # A machine that has just started reads small numbers, which a loss may equal.
    return all(type(value) is float for value in values) and any(
        all(max(now - _DAY, now / 2) < value <= now for value in values) for now in readings
    )


def _starts_from_a_literal(access_path: AccessPath, lines: set[int], future: Future) -> bool:
    """Apart from these lines of the loop, is it only ever set to something like 0 or inf?

    If not, a resume may well work it out again from the step.
    """
    kind, name = access_path[-1]
    values = [
        value
        for file in future.flow.files
        for line, value in source.assignments_to(str(name), file)
        if line not in lines
    ]
    return all(map(_is_literal, values)) and (bool(values) or kind != "name")  # a field or an entry


def _is_literal(node: ast.expr) -> bool:
    names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    return all(name in ("float", "math", "np", "torch", "deque", "set", "dict") for name in names)
