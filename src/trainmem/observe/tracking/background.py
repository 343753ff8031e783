"""Saves that another thread or process writes, and the place in training where each began."""

from pathlib import Path
from typing import Any

from trainmem.observe.discovery.frames import users_line
from trainmem.observe.places import Location, Save, SavePoint
from trainmem.observe.tracking.thread import TrainingThread
from trainmem.state.checkpoints.formats import is_checkpoint

OPTIMIZER_STATE = "optimizer state"
MODULE_STATE = "module state"
HAND_OFF = "hand-off"
# What the training thread does to begin a save, the surest sign first.
_SIGNS = ((OPTIMIZER_STATE, HAND_OFF), (OPTIMIZER_STATE,), (MODULE_STATE, HAND_OFF), (HAND_OFF,))
_MOST_PLACES = 1000  # to remember; a script that logs through a queue hands off at every update


class BackgroundSaves:
    def __init__(self, thread: TrainingThread) -> None:
        self._thread = thread
        self.paths: set[Path] = set()
        self.calls: dict[SavePoint, dict[str, Location | None]] = {}  # each with the user's line
        self.under_way: set[object] = set()  # the saves that are known not to be written yet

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

    def writing(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_current():
            return original(*args, **kwargs)
        self.under_way.add(token := object())
        try:
            return original(*args, **kwargs)
        finally:
            self.under_way.discard(token)

    def writing_later(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For `torch.distributed.checkpoint.async_save`, which returns a future."""
        answer = original(*args, **kwargs)
        with self._thread.unobserved():
            future = getattr(answer, "upload_completion", answer)
            self.under_way.add(future)
            future.add_done_callback(self.under_way.discard)
        return answer
