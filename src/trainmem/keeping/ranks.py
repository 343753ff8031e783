"""Have every rank keep its part of a save that only the first rank may know of.

They join no collective. The first rank writes a request into one file, which a thread on each of
the others reads. Those hold snapshots of their last few updates ready.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainmem.keeping.kept import Statement
from trainmem.keeping.shelf import Shelf, When
from trainmem.keeping.snapshots import Snapshot
from trainmem.observe.tracking.thread import start_unlisted

_PATIENCE = 5.0  # seconds for which a save waits for the other ranks
_PATIENCE_AT_EXIT = 2.0  # and for which they wait for the first rank's last save
_READS_A_SECOND = 1000  # of the request, by all ranks together
_LEAST_PAUSE = 0.02
_UPDATES = 16  # by which a rank may run ahead of the first


class FirstRank:
    def __init__(self, shelf: Shelf, requests: Path, ranks: int) -> None:
        self._shelf = shelf
        self._requests = requests
        self._ranks = ranks
        self._unanswered: str | None = None  # the last save, if some rank has failed it

    def ask(self, save: str, update: int, goes_on_at: Statement | None) -> None:
        self._write([save, update, goes_on_at])

    def wait(self, save: str) -> set[int]:
        """The ranks that have not answered. A job is held up by those only once."""
        is_hopeless = self._unanswered and self._missing(self._unanswered)
        deadline = time.monotonic() + (0 if is_hopeless else _PATIENCE + _pause(self._ranks))
        while (missing := self._missing(save)) and time.monotonic() < deadline:
            time.sleep(_pause(self._ranks) / 10)
        self._unanswered = save if missing else None
        return missing

    def _missing(self, save: str) -> set[int]:
        return set(range(self._ranks)) - self._shelf.ranks_of(save)

    def end(self) -> None:
        self._write({"ended": time.time()})

    def _write(self, request: object) -> None:
        """In place, since NFS looks again at a file that it knows, but not at a folder."""
        self._requests.parent.mkdir(parents=True, exist_ok=True)
        self._requests.write_text(json.dumps(request))


@dataclass
class _Request:
    save: str
    update: int
    goes_on_at: Statement | None
    written: dict[When, Snapshot] = field(default_factory=dict)


class OtherRank:
    def __init__(
        self,
        shelf: Shelf,
        requests: Path,
        rank: int,
        ranks: int,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._shelf = shelf
        self._requests = requests
        self._rank = rank
        self._ranks = ranks
        self._on_error = on_error
        self._snapshots: dict[tuple[int, When], Snapshot] = {}
        self._open: list[_Request] = []
        self._has_first_rank_ended = False
        self._is_idle = True
        self.sees_saves = False  # then it needs no snapshot of the other updates
        requests.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(requests, os.O_CREAT | os.O_RDONLY, 0o666))
        self._last_text = requests.read_text()  # an earlier run's
        start_unlisted(self._serve)

    def offer(self, update: int, when: When, snapshot: Snapshot) -> None:
        self._snapshots[update, when] = snapshot
        self._is_idle = False
        if len(self._snapshots) > 2 * _UPDATES:
            del self._snapshots[next(iter(self._snapshots))]

    def _serve(self) -> None:
        try:
            while True:
                time.sleep(_pause(self._ranks))
                self._read_request()
                for request in self._open:
                    self._answer(request)
                self._is_idle = True
        except Exception as error:
            self._has_first_rank_ended = True
            self._on_error(error)

    def _read_request(self) -> None:
        text = self._requests.read_text()
        if text == self._last_text:
            return
        try:
            request = json.loads(text)
        except ValueError:  # it is being written
            return
        self._last_text = text
        if isinstance(request, dict):
            self._has_first_rank_ended = True
            return
        save, update, statement = request
        if self._open and not self._open[-1].written:
            self.sees_saves = False  # it has missed one
        same_update = [earlier for earlier in self._open if earlier.update == update]
        self._open = [*same_update, _Request(save, update, statement and Statement(*statement))]

    def _answer(self, request: _Request) -> None:
        moments: list[When] = ["save", "update"] if request is self._open[-1] else ["update"]
        for when in moments:
            snapshot = self._snapshots.get((request.update, when))
            if snapshot and request.written.get(when) is not snapshot:
                kept = snapshot.kept(self._ranks, request.goes_on_at)
                self._shelf.write(request.save, self._rank, when, kept)
                request.written[when] = snapshot

    def end(self, update: int) -> None:
        """The first rank may be about to save, as on pre-emption."""
        deadline = time.monotonic() + _PATIENCE_AT_EXIT
        while not self._has_first_rank_ended and time.monotonic() < deadline:
            last = self._open[-1] if self._open else None
            if last and last.update == update and last.written and self._is_idle:
                return
            time.sleep(_LEAST_PAUSE / 2)


def _pause(ranks: int) -> float:
    return max(_LEAST_PAUSE, ranks / _READS_A_SECOND)
