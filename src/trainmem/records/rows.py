"""The one row that a record has for an update, and the one writer of a rank's rows.

A `Recorder` fills rows by hand, and a watched job by itself. This imports no torch.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from trainmem.records import log

BATCH_CHECKSUMS = "batch_checksums"
_NUMBERS = re.compile(rb'\{"step": (-?\d+), "start": (\d+),.*\}\n')


@dataclass
class Row:
    step: int
    start: int  # the number of the process, or of the load, that made it
    rates: list[float | None]
    state: dict[str, str]  # checksums, by "carrier:owner"
    columns: dict[str, Any] = field(default_factory=dict)  # such as the loss
    batch: dict[str, str] = field(default_factory=dict)  # a watch's checksums, by their source

    @property
    def loss(self) -> float | None:
        return self.columns.get("loss")

    def as_entry(self) -> dict[str, Any]:
        numbers = {"step": self.step, "start": self.start}
        batch = {BATCH_CHECKSUMS: self.batch} if self.batch else {}
        return {**numbers, **self.columns, **batch, "lr": self.rates, "state": self.state}

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Row":
        step, start, state = entry.pop("step"), entry.pop("start"), entry.pop("state")
        batch = entry.pop(BATCH_CHECKSUMS, {})
        return cls(step, start, entry.pop("lr", []), state, entry, batch)


class RowWriter:
    """With `most_bytes`, the older rows are thinned whenever the file grows past that."""

    def __init__(self, record: Path, rank: int, ranks: int, most_bytes: int | None = None) -> None:
        self.folder = log.rank_folder(record, rank)
        self._place = {"rank": rank, "ranks": ranks}
        self._most_bytes = most_bytes

    def begin(self, start: int, settings: dict[str, Any], **about: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        entry = {"format": log.FORMAT, "start": start, "before": {}, **about, **self._place}
        log.append(self.folder / log.STARTS, {**entry, "settings": settings})

    def write(self, rows: Iterable[Row]) -> None:
        size = log.append(self.folder / log.STEPS, *(row.as_entry() for row in rows))
        if self._most_bytes and size > self._most_bytes:
            _thin(self.folder / log.STEPS, size)


def read_rows(folder: Path, start: int, steps: range, most: int | None = None) -> list[Row]:
    """Those of one start and these steps, without parsing the others."""
    lines = (
        line
        for line, step, its_start in _numbered_lines(folder / log.STEPS)
        if its_start == start and step in steps and line.endswith(b"}}\n")
    )
    return [Row.of(json.loads(line)) for line in islice(lines, most)]


def _numbered_lines(path: Path) -> Iterator[tuple[bytes, int, int]]:
    """Each whole line, with its step and its start."""
    if path.exists():
        with path.open("rb") as lines:
            for line in lines:
                if numbers := _NUMBERS.fullmatch(line):
                    yield line, int(numbers[1]), int(numbers[2])


def _thin(path: Path, size: int) -> None:
    """Keep the newest quarter whole, and of the rest an even choice that fills another quarter.

    Each start keeps its first and its last row, which say how many updates it made.
    """
    older: list[tuple[int, int]] = []  # the step and the length of each older line
    older_bytes = 0
    for line, step, _ in _numbered_lines(path):
        older_bytes += len(line)
        if older_bytes > size * 3 // 4:
            break
        older.append((step, len(line)))
    stride = 2
    while sum(length for step, length in older if step and not step % stride) > size // 4:
        stride *= 2
    draft = path.with_suffix(".draft")
    with draft.open("wb") as kept:
        passed_over, last_start = b"", None
        for index, (line, step, start) in enumerate(_numbered_lines(path)):
            if start != last_start:
                kept.write(passed_over)
            if start != last_start or index >= len(older) or not step % stride:
                kept.write(line)
                passed_over = b""
            else:
                passed_over = line
            last_start = start
    draft.replace(path)
