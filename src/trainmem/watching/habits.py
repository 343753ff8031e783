"""What a job did after its earlier saves, and so would have done after the one that it ended at.

A habit is no proof, so by itself it only keeps a resume from a yes.
"""

from dataclasses import replace

from trainmem.observe.discovery.live import DEVICE_GENERATOR, TORCH_GENERATOR
from trainmem.state.carriers import Key
from trainmem.state.fingerprint import Mismatch, compare
from trainmem.watching.matching import renamed
from trainmem.watching.moments import Moment, writes_between
from trainmem.watching.store import RankStore, SaveId

_MOST_SAVES = 3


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

    def left_undone(self) -> list[Mismatch]:
        """What changed after the previous save, and is now still as it was saved."""
        if not (self._moments and self._is_in_rhythm):
            return []
        before, after = (moment.entries for moment in self._moments[-1])
        saved, now = self._at_save.entries, self._now.entries
        unchanged = {
            key for key in saved.keys() & now.keys() if saved[key].checksum == now[key].checksum
        }
        mismatches = compare({key: before[key] for key in before if key in unchanged}, after)
        return [
            replace(mismatch, missing=[], added=[])
            for mismatch in mismatches
            if mismatch.changed and mismatch.role not in ("cache", "generator")
        ]

    def writes_otherwise(self, module: str, writes: int) -> bool:
        """Were its buffers always written as often up to the next update, and now more often?"""
        habit = [writes_between(module, before, after) for before, after in self._moments]
        return self._breaks(habit, writes) and writes > (habit[0] or 0)

    def _breaks(self, habit: list[int | None], now: int | None, fewest: int = 1) -> bool:
        is_a_habit = self._is_in_rhythm and len(habit) >= fewest and len(set(habit)) == 1
        return is_a_habit and habit[0] != now

    def draws_otherwise(self, generator: str, advance: int | None) -> bool:
        """Did it always draw the same number of words up to the next update, and now another?"""
        advances = [after.advances.get(generator) for _, after in self._moments]
        # NumPy and Python reject some draws, so that one count tells nothing.
        fewest = 1 if generator in (TORCH_GENERATOR, DEVICE_GENERATOR) else _MOST_SAVES
        return self._breaks(advances, advance, fewest)
