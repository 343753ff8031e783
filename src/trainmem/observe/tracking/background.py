"""Saves that another thread or process writes, and the place in training where each began."""

from pathlib import Path

from trainmem.observe.discovery.frames import users_line
from trainmem.observe.places import Location, Save, SavePoint
from trainmem.state.checkpoints.formats import is_checkpoint

OPTIMIZER_STATE = "optimizer state"
MODULE_STATE = "module state"
HAND_OFF = "hand-off"
# What the training thread does to begin a save, the surest sign first.
_SIGNS = ((OPTIMIZER_STATE, HAND_OFF), (OPTIMIZER_STATE,), (MODULE_STATE, HAND_OFF), (HAND_OFF,))
_MOST_PLACES = 1000  # to remember; a script that logs through a queue hands off at every update


class BackgroundSaves:
    def __init__(self) -> None:
        self.paths: set[Path] = set()
        self.calls: dict[SavePoint, dict[str, Location | None]] = {}  # each with the user's line

    def on_call(self, call: str, here: SavePoint) -> None:
        lines = self.calls.setdefault(SavePoint(here.update, here.passes), {})
        if call not in lines:
            lines[call] = users_line()
        if len(self.calls) > _MOST_PLACES:
            del self.calls[next(iter(self.calls))]

    def first(self, after: int) -> Save | None:
        """The first save that has reached the disk, of those begun from update `after` on."""
        if not (files := sorted(filter(is_checkpoint, list(self.paths)))):
            return None
        for signs in _SIGNS:
            for place, lines in self.calls.items():
                if place.update >= after and all(sign in lines for sign in signs):
                    point = SavePoint(place.update, place.passes, trigger=signs[0])
                    return Save(point, files, lines[signs[-1]])
        self.paths.difference_update(files)  # they are of an earlier save
        return None
