"""Decide which calls are a save, and keep its fingerprints."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trainmem.state.optimizers import is_optimizer
from trainmem.state.values import leaves
from trainmem.watching.store import Saved, SaveId, Store, View
from trainmem.watching.views import weights_checksum

_MOST_FILES = 20
Viewing = Callable[[], View]


class Saves:
    """A fingerprint is on the disk before the save's first byte, so a kill cannot come between."""

    def __init__(self, store: Store, start: int, ranks: int) -> None:
        self.store = store
        self._start = start
        self._ranks = ranks
        self._latest: Saved | None = None
        self._asked: SaveId | None = None  # where a module's state was last asked for
        self._hinted: SaveId | None = None  # where something last looked like a save
        self._is_confirmed = True  # by a call that writes, since then
        self._is_writing = False

    def on_state_asked(self, step: int, passes: int, of_optimizer: bool, viewing: Viewing) -> None:
        here = SaveId(self._start, step, passes)
        if of_optimizer:
            self._hint(here, viewing, is_whole=True)
        else:
            self._asked = here

    def on_hand_over(self, step: int, passes: int, viewing: Viewing) -> None:
        """To a thread or a process, which may write it."""
        if (here := SaveId(self._start, step, passes)) == self._asked:
            self._hint(here, viewing, is_whole=False)

    def _hint(self, here: SaveId, viewing: Viewing, *, is_whole: bool) -> None:
        """What comes at every update, and is never written, is logging or an average."""
        if here != self._hinted:
            is_routine = (
                self._hinted and here.step <= self._hinted.step + 1 and not self._is_confirmed
            )
            self._hinted = here
            self._is_confirmed = False
            if is_routine:
                return
        elif not self._is_at(here):
            return
        self._take(here, viewing, is_whole=is_whole)

    def on_writing(
        self, step: int, passes: int, content: Any, weights: list[Tensor], viewing: Viewing
    ) -> None:
        here = SaveId(self._start, step, passes)
        if self._is_at(here):
            return
        shapes = {weight.shape for weight in weights}
        held = [
            isinstance(leaf, nn.Module)
            or is_optimizer(leaf)
            or getattr(leaf, "shape", None) in shapes
            for leaf in leaves(content)
            if isinstance(leaf, Tensor | nn.Module) or hasattr(type(leaf), "step")
        ]
        if here in (self._asked, self._hinted) or (held and 2 * sum(held) >= len(held)):
            self._take(here, viewing, is_whole=here == self._hinted)

    def _is_at(self, here: SaveId) -> bool:
        return self._latest is not None and self._latest.id == here

    def _take(self, here: SaveId, viewing: Viewing, *, is_whole: bool) -> None:
        # An export of other weights, such as an average's, may come before the checkpoint.
        if self._latest and self._is_at(here) and (self._latest.is_whole or not is_whole):
            return
        view = viewing()
        self.store.keep_view(here, "save", view)
        self._latest = Saved(here, self._ranks, weights_checksum(view), is_whole)
        self.store.note(self._latest)

    def note_file(self, name: str | None, step: int, passes: int, is_training_thread: bool) -> None:
        """Another thread writes what was last handed over."""
        here = SaveId(self._start, step, passes)
        self._is_writing = bool(self._latest) and (self._is_at(here) or not is_training_thread)
        if self._latest and self._is_writing:
            self._is_confirmed = True
            if name and name not in self._latest.files and len(self._latest.files) < _MOST_FILES:
                self._latest.files.append(name)

    def on_written(self) -> None:
        if self._latest and self._is_writing:
            self._latest.is_written = True
            self.store.note(self._latest)

    def keep_pass(self, view: View) -> None:
        if self._latest:
            self.store.keep_view(self._latest.id, "pass", view)
