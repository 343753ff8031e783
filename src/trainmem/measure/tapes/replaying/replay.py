"""The script's step, played from a tape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainmem.errors import InputError
from trainmem.measure.tapes.calls import Player, Program, RecordedCall
from trainmem.measure.tapes.recording.between import Flip
from trainmem.measure.tapes.recording.cutting import Tape
from trainmem.measure.tapes.recording.spool import Spool

SPENT = "updates_spent"


class RecordedUpdate(dict[str, Any]):
    """A recorded update, which serves as a batch. Its entries are its data."""

    tape: Tape
    slots: list[int]  # of each tensor in self["data"]
    passes: Sequence[Any] = ()  # that a probe reads
    is_held_out = False  # for the probe, so that it only holds its place in the schedule
    as_rows: Callable[["RecordedUpdate"], "RecordedUpdate"] | None = (
        None  # if rows can move between updates
    )

    @classmethod
    def of(cls, tape: Tape, calls: Sequence[RecordedCall]) -> "RecordedUpdate":
        data = {call.results[0]: call.constant.value for call in calls if call.constant}
        # With a tensor that has no rows, no measurement cuts it: a tape holds its own shapes.
        update = cls(data=list(data.values()), update=torch.tensor(tape.update))
        update.tape = tape
        update.slots = [slot or 0 for slot in data]
        return update

    def by_slot(self) -> dict[int, Tensor]:
        return dict(zip(self.slots, self["data"], strict=True))

    def __repr__(self) -> str:
        return f"<update {self.tape.update}>"


@dataclass
class Position:
    """Updates since the recording began. It is branched with the state."""

    updates: int = 0


class TapeReplay:
    def __init__(self, tapes: Sequence[Tape], spool: Spool) -> None:
        self.tapes = tapes
        self.obstacle = ""  # why these tapes cannot be played at all
        self.position = Position()
        self.schedulers: Sequence[Any] = ()
        self.flips: Sequence[Flip] = ()
        self.description: dict[str, Any] = {SPENT: 0}  # which a result's manifest takes over
        self.after: Callable[[RecordedCall, Any], None] | None = None  # hears each call's result
        self._own_rng = False
        self._spool = spool

    @contextmanager
    def drawing_as_the_script(self) -> Iterator[None]:
        before, self._own_rng = self._own_rng, True
        try:
            yield
        finally:
            self._own_rng = before

    @cached_property
    def _programs(self) -> dict[Tape, tuple[Program, Program]]:
        return {tape: (Program(tape.calls), Program(tape.tail)) for tape in self.tapes}

    def check(self, batch: Any) -> None:
        if self.obstacle:
            raise InputError(f"These updates cannot be replayed. {self.obstacle}")
        if not (isinstance(batch, RecordedUpdate) and batch.tape in self._programs):
            raise InputError(
                "This Learner replays recorded updates, so its batches must come from the "
                f"`updates` or the `probe` of the same capture, not be a {type(batch).__name__}."
            )

    def step(
        self,
        model: Any,
        batch: RecordedUpdate,
        *,
        own_rng: bool = False,
        after: Callable[[RecordedCall, Any], None] | None = None,
    ) -> None:
        self.check(batch)
        if batch.is_held_out:
            self.skip()
            return
        self.description[SPENT] += 1
        data = batch.by_slot()
        self._spool.note_use(sum(value.nbytes for value in data.values() if not value.is_sparse))
        own_rng = own_rng or self._own_rng
        player = Player(self.position.updates, data, own_rng, after=after or self.after)
        player.play(self._programs[batch.tape][0])
        self._end(player)

    def skip(self) -> None:
        """Let an update's place go by, as when a script drops a batch."""
        self._advance()

    def _end(self, player: Player) -> None:
        # The last tape's tail is cut short, so later updates take the one before it.
        last = len(self.tapes) - 1
        tape = self.tapes[player.position if player.position <= last else last - 1]
        player.play(self._programs[tape][1])
        self._advance()

    def _advance(self) -> None:
        self.position.updates += 1
        for scheduler in self.schedulers:
            scheduler.step()
