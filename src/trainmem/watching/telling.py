"""What a watch says in the job's log. Ranks meet only through the record's files."""

import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainmem.report.text import counted, ranks_text
from trainmem.watching import ENDED, STRICT_STATUS, STRICT_VARIABLE
from trainmem.watching.disk import Disk, start_unlisted
from trainmem.watching.store import RankStore, RankVerdict
from trainmem.watching.verdicts import JobVerdict

if TYPE_CHECKING:
    from trainmem.watching.events import Events

_PATIENCE = 90  # seconds for the other ranks; NFS may hide a new file for 60
_LONGEST_PAUSE = 2  # seconds between two looks for them
_FIRST_RANKS_LEAD = 10  # seconds by which its own verdict may come later than another's
_LAST_WAIT = 2  # seconds, once the process is about to end
_NEVER_COMPARED = "Let it run without --strict until its next save, which is then in the record."


def say(*lines: str) -> None:
    """In one write, so that other ranks' output does not come between."""
    first, *rest = lines
    text = "".join([f"trainmem: {first}\n", *(f"trainmem:   {line}\n" for line in rest)])
    with suppress(OSError, ValueError, AttributeError):  # the log may be on the disk that is full
        sys.stderr.write(text)
        sys.stderr.flush()


def mark(name: str) -> None:
    """Tell `trainmem watch --strict`, if that started the job."""
    if folder := os.environ.get(STRICT_VARIABLE):
        with suppress(OSError):
            Path(folder, name).touch()


class Teller:
    """A rank that has lost state speaks by itself. The first rank says the rest, for all."""

    def __init__(
        self,
        store: RankStore,
        ranks: int,
        disk: Disk,
        *,
        strict: bool,
        events: "Events | None" = None,
    ) -> None:
        self._events = events
        self._store = store
        self._ranks = ranks
        self._disk = disk
        self._strict = strict
        self._deadline = 0.0
        self._has_heard_all = threading.Event()
        self._has_heard_all.set()
        self._unsettled_start: int | None = None  # for which a strict watch has no answer yet

    def tell(
        self, start: int, verdict: RankVerdict, watching: str | None, *, may_end: bool
    ) -> None:
        """`watching` says what is watched, if that has not been said yet."""
        self.keep(start, verdict)
        self._disk.wait(_LAST_WAIT)
        if self._ranks == 1:
            self._speak_for_all(JobVerdict(start, {0: verdict}), watching)
        elif not self._store.rank:
            self._deadline = time.monotonic() + _PATIENCE
            self._has_heard_all.clear()
            start_unlisted(lambda: self._gather(start, verdict, watching))
        if self._ranks > 1 and verdict.is_judged and may_end:
            self._unsettled_start = start
        self._speak_of_a_failure(start, verdict, may_end=may_end)

    def tell_again(self, start: int, verdict: RankVerdict, *, may_end: bool) -> None:
        """It has got worse. One rank's loss soon makes every rank's updates go otherwise."""
        self.keep(start, verdict)
        self._disk.wait(_LAST_WAIT)
        if verdict.lost:
            self._speak_of_a_failure(start, verdict, may_end=may_end)
        elif not self._store.was_told(start) and self._store.claim(start, "parted"):
            self._say(JobVerdict(start, {self._store.rank: verdict}, is_whole=False))

    def _say(self, verdict: JobVerdict) -> None:
        say(*verdict.lines())
        if self._events:
            self._disk.submit(self._events.tell_verdict, verdict)
            self._disk.wait(_LAST_WAIT)  # a strict watch may end the job at once

    def keep(self, start: int, verdict: RankVerdict) -> None:
        self._disk.submit(self._store.keep_verdict, start, replace(verdict))

    def _speak_of_a_failure(self, start: int, verdict: RankVerdict, *, may_end: bool) -> None:
        of_this_rank = JobVerdict(start, {self._store.rank: verdict}, is_whole=False)
        ends = self._strict and may_end and of_this_rank.fails_a_strict_watch
        if verdict.lost:
            carriers = "+".join(sorted({carrier for carrier, _ in verdict.lost}))
            if self._ranks == 1 or self._store.claim(start, carriers):
                self._say(of_this_rank)
        if ends:
            self._end(start, of_this_rank)

    def _end(self, start: int, verdict: JobVerdict) -> None:
        mark(ENDED)
        if (
            self._ranks > 1
        ):  # a launcher ends the other ranks with this one, before they have spoken
            time.sleep(1)
            self.finish()
        if self._ranks == 1 or self._store.claim(start, "ended"):
            advice = [] if verdict.step is not None else [_NEVER_COMPARED]
            say("The job ends here, since the watch is strict.", *advice)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(STRICT_STATUS)  # an exception could be caught by a handler that saves

    def _gather(self, start: int, of_first_rank: RankVerdict, watching: str | None) -> None:
        verdicts = {0: of_first_rank}
        pause = 0.02
        while True:
            for rank in set(range(self._ranks)) - verdicts.keys():
                with suppress(OSError, ValueError):  # it may be there at the next look
                    if verdict := self._store.of_rank(rank).recent_verdict(start):
                        verdicts[rank] = verdict
            if len(verdicts) == self._ranks or time.monotonic() > self._deadline:
                break
            wake = time.monotonic() + pause
            while time.monotonic() < min(wake, self._deadline):
                time.sleep(0.02)
            pause = min(2 * pause, _LONGEST_PAUSE)
        job = JobVerdict(start, verdicts)
        of_first_rank.of_all_ranks = job.but_for_the_allowed
        self.keep(start, of_first_rank)
        self._speak_for_all(job, watching)
        self._has_heard_all.set()

    def _speak_for_all(self, job: JobVerdict, watching: str | None) -> None:
        if watching:
            ranks = counted(self._ranks, "rank")
            if len(job.verdicts) < self._ranks:
                ranks = f"only {len(job.verdicts)} of {ranks}"
            say(f"Watching {watching}, on {ranks}.")
        losers = sorted({rank for loss in job.lost for rank in loss["ranks"]})
        has_spoken = any(verdict.lost for verdict in job.verdicts.values())
        if has_spoken and len(losers) > 1:
            say(f"In all, state was lost on {ranks_text(losers, self._ranks)}.")
        elif not has_spoken and any(verdict.is_judged for verdict in job.verdicts.values()):
            self._say(job)

    def before_save(self) -> None:
        """A strict watch lets no rank save until it is known that no other has lost state."""
        start, self._unsettled_start = self._unsettled_start, None
        if start is None or not self._strict:
            return
        began = time.monotonic()
        while (waited := time.monotonic() - began) < _PATIENCE + _LONGEST_PAUSE:
            first = self._store.of_rank(0).recent_verdict(start)
            if first and first.of_all_ranks == "no":
                self._end(start, JobVerdict(start, {0: first}))
            has_no_shared_folder = first is None and waited > _FIRST_RANKS_LEAD
            if has_no_shared_folder or (first and first.of_all_ranks):
                return
            time.sleep(0.05)

    def finish(self) -> None:
        """The first rank says what it has heard so far."""
        self._deadline = min(self._deadline, time.monotonic() + _LAST_WAIT)
        self._has_heard_all.wait(2 * _LAST_WAIT)
