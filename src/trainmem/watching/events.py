"""`watch --events`: a line of JSON for each verdict and each jump, from the disk's thread."""

import json
import math
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from trainmem.files import to_json
from trainmem.records.rows import Row
from trainmem.stats.jumps import jumps_in
from trainmem.watching import TO_THE_LOG
from trainmem.watching.telling import say
from trainmem.watching.verdicts import JobVerdict

FORMAT = 1
_WINDOW = 600  # of the latest losses
_PAST = 64  # rows that a jump needs before it, once the window has begun to slide
_AFTER = 8  # and after it, since the very end of a curve is judged least well
_APART = 32  # updates between two jumps that are told
_EVERY = 100  # rows between two looks, unless they take longer than
_LONGEST_WAIT = 30  # seconds


class Events:
    def __init__(self, destination: str, record: Path) -> None:
        self._destination = destination
        self._record = record
        self._has_failed = False
        self._start = 0
        self._losses: deque[tuple[int, float]] = deque(maxlen=_WINDOW)
        self._unseen = 0
        self._looked = time.monotonic()
        self._told = -math.inf  # the last jump's step
        self._was_finite = False

    def tell_verdict(self, verdict: JobVerdict) -> None:
        event = "resume" if verdict.is_resume else "start over"
        self._write(event, {**verdict.to_dict(), "text": " ".join(verdict.lines())})

    def see(self, rows: list[Row]) -> None:
        for row in rows:
            if row.start != self._start:
                self.look()
                self._start, self._told = row.start, -math.inf
                self._losses.clear()
            self._see_loss(row.step, row.loss)
        is_due = self._unseen >= _EVERY or time.monotonic() - self._looked > _LONGEST_WAIT
        if is_due:
            self.look()

    def _see_loss(self, step: int, loss: float | None) -> None:
        """A row has no loss if that is not finite, or if the script shows none at all."""
        if loss is not None:
            self._losses.append((step, loss))
            self._unseen += 1
        elif self._was_finite:
            self._tell_jump(step, None, None, f"The loss is not finite at update {step:,}.")
        self._was_finite = loss is not None

    def look(self) -> None:
        if not self._unseen:
            return
        self._unseen, self._looked = 0, time.monotonic()
        steps, losses = map(np.array, zip(*self._losses, strict=True))
        first = _PAST if len(steps) == _WINDOW else 0
        for jump in jumps_in(losses):
            step = int(steps[jump.start])
            is_clear = jump.kind != "drop" and first <= jump.start < len(steps) - _AFTER
            if is_clear and step > self._told + _APART:
                text = f"At update {step:,} the loss went from {jump.level:.3g} to {jump.peak:.3g}."
                self._tell_jump(step, jump.level, jump.peak, text)

    def _tell_jump(self, step: int, level: float | None, peak: float | None, text: str) -> None:
        self._told = step
        self._write(
            "jump", {"start": self._start, "step": step, "level": level, "peak": peak, "text": text}
        )

    def _write(self, event: str, fields: dict[str, Any]) -> None:
        about = {"trainmem": event, "format": FORMAT, "time": round(time.time())}
        whole = {**about, "record": str(self._record), **fields}
        line = json.dumps(json.loads(to_json(whole))) + "\n"
        try:
            if self._destination == TO_THE_LOG:
                sys.stderr.write(line)
                sys.stderr.flush()
            else:
                with Path(self._destination).open("a", encoding="utf-8") as file:
                    file.write(line)
        except (OSError, ValueError) as error:
            if not self._has_failed:
                self._has_failed = True
                say(f"An event could not be written, and watching goes on: {error}")
