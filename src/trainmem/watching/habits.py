"""What a job did after its earlier saves, and so would have done after the one that it ended at.

Where it has no habit yet, its source tells. Neither is a proof, so by itself
each only keeps a resume from a yes.
"""

import linecache
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from trainmem.observe.discovery.access_paths import attributes
from trainmem.observe.discovery.live import DEVICE_GENERATOR, TORCH_GENERATOR, Live
from trainmem.observe.flow.after_save import Skipped, skipped_after
from trainmem.observe.tracking.lines import Lines, moved_line, users_lines
from trainmem.state.carriers import Key
from trainmem.state.checksums import checksum
from trainmem.state.fingerprint import Mismatch, compare
from trainmem.watching.matching import renamed
from trainmem.watching.moments import Moment, writes_between
from trainmem.watching.store import RankStore, SaveId

_MOST_SAVES = 3


def saving_lines() -> dict[str, tuple[int, str]]:
    return {
        function: (line, checksum(linecache.getline(file, line)))
        for function, (file, line) in users_lines().items()
    }


def _in_this_run(lines: dict[str, tuple[int, str]]) -> Lines:
    """The script may have moved, or have been edited above its save."""
    present = {}
    running = users_lines()
    for function, (line, text_checksum) in lines.items():
        module = sys.modules.get(function.partition(":")[0])
        file = (
            running[function][0] if function in running else str(attributes(module).get("__file__"))
        )
        if moved := moved_line(file, line, text_checksum):
            present[function] = (file, moved)
    return present


def _lengths_in(source: Any, *, but: str) -> set[int]:
    """In rows and in batches, of anything that this object holds."""
    parts = [part for name, part in attributes(source).items() if name != but]
    numbers = {part for part in parts if type(part) is int and part > 0}
    sized = [part for part in parts if type(part) in (list, tuple, range, Tensor, np.ndarray)]
    rows = numbers | {len(part) for part in sized if getattr(part, "ndim", 1)}
    return {-(-count // size) for count in rows for size in (1, *numbers)}


class Habits:
    def __init__(self, store: RankStore, save: SaveId, at_save: Moment, now: Moment) -> None:
        self._at_save = at_save
        self._now = now
        earlier = [other for other in store.saves() if other.start == save.start and other < save]
        steps = [0, *(other.step for other in earlier), save.step][-3:]
        # A save that is out of their rhythm, as on pre-emption, is made at another line.
        self._is_in_rhythm = len(steps) == 3 and steps[1] - steps[0] == steps[2] - steps[1]
        self._moments: list[tuple[Moment, Moment]] = []  # of each save, and of its next update
        for other in earlier[-_MOST_SAVES:]:
            before, after = store.moment(other, "save"), store.moment(other, "update")
            if before and after:
                self._moments.append((renamed(before, now), renamed(after, now)))

    def changed(self) -> set[Key] | None:
        """What the job has changed between a save and its next update. None if it had no other."""
        if not self._moments:
            return None
        mismatches = (compare(before.entries, after.entries) for before, after in self._moments)
        return {key for some in mismatches for mismatch in some for key in mismatch.changed}

    @cached_property
    def _unchanged(self) -> set[Key]:
        saved, now = self._at_save.entries, self._now.entries
        shared = saved.keys() & now.keys()
        return {key for key in shared if saved[key].checksum == now[key].checksum}

    def skipped(self, live: Live, generators: Collection[Key], seconds: float) -> Skipped:
        """What the source changes after the save, and is still as it was saved. This may raise."""
        saving = _in_this_run(self._at_save.lines)
        has_a_habit = self._moments and self._is_in_rhythm
        keys = [] if has_a_habit else sorted(self._unchanged)
        drawn = [key for key in generators if not self._always_draws_alike(key.owner)]
        if not (keys or drawn):
            return Skipped()
        ends_epoch = self._at_save.loader is not None and self._at_save.loader.left == 0
        return skipped_after(live, saving, keys, drawn, ends_epoch=ends_epoch, seconds=seconds)

    def left_undone(self, skipped: Skipped) -> list[Mismatch]:
        """What changed after the previous save, and is now still as it was saved."""
        if not (self._moments and self._is_in_rhythm):
            before = {key: self._at_save.entries[key] for key in sorted(skipped.changed)}
            after = {key: entry._replace(checksum="") for key, entry in before.items()}
        else:
            before, after = (moment.entries for moment in self._moments[-1])
        unchanged = self._unchanged
        mismatches = compare({key: before[key] for key in before if key in unchanged}, after)
        return [
            replace(mismatch, missing=[], added=[])
            for mismatch in mismatches
            if mismatch.changed and mismatch.role not in ("cache", "generator")
        ]

    def at_their_end(self, live: Live) -> list[Key]:
        """Positions from which one more update would have passed a length that their source has."""
        keys = []
        for key, entry in self._at_save.entries.items():
            saved, now = entry.whole_number, self._now.entries.get(key, entry).whole_number
            if entry.role == "position" and saved and now is not None and now < saved:
                source = live.scope.get(live.variables[key.owner].access_paths[0][:-1])
                lengths = _lengths_in(source, but=key.owner.rpartition(".")[2])
                if any(saved <= length <= saved + now for length in lengths):
                    keys.append(key)
        return keys

    def writes_otherwise(self, module: str, writes: int) -> bool:
        """Were its buffers always written as often up to the next update, and now more often?"""
        habit = [writes_between(module, before, after) for before, after in self._moments]
        if not self._is_a_habit(habit):
            return writes > self._at_save.usual_writes.get(module, writes)
        return writes > (habit[0] or 0)

    def _is_a_habit(self, counts: list[int | None], fewest: int = 1) -> bool:
        return self._is_in_rhythm and len(counts) >= fewest and len(set(counts)) == 1

    def draws_otherwise(self, generator: str, advance: int | None) -> bool:
        """Did it always draw the same number of words up to the next update, and now another?"""
        is_a_habit = self._always_draws_alike(generator)
        return is_a_habit and self._moments[0][1].advances.get(generator) != advance

    def _always_draws_alike(self, generator: str) -> bool:
        advances = [after.advances.get(generator) for _, after in self._moments]
        # NumPy and Python reject some draws, so that one count tells nothing.
        fewest = 1 if generator in (TORCH_GENERATOR, DEVICE_GENERATOR) else _MOST_SAVES
        return self._is_a_habit(advances, fewest)
