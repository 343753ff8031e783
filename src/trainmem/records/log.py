"""A record on disk: a folder of two append-only files of JSON lines, and one such for each rank.

Rank 0 writes into the folder itself, and rank N into its subfolder `rank-N`.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainmem.errors import InputError

FORMAT = 2
STARTS, STEPS = "starts.jsonl", "steps.jsonl"
_OPENINGS = (b'{"step": ', b'{"format": ')


def append(path: Path, *entries: dict[str, Any]) -> int:
    """In one write, so that a kill cannot lose a line that was logged. Returns the file's size."""
    lines = b"".join(json.dumps(entry, default=str).encode() + b"\n" for entry in entries)
    with path.open("ab+") as file:
        if file.tell():  # a full disk may have left half a line, which must not swallow these
            file.seek(-1, 2)
            lines = lines if file.read() == b"\n" else b"\n" + lines
        file.write(lines)
        return file.tell()


@dataclass(frozen=True)
class Record:
    """Of one rank."""

    folder: Path
    starts: dict[int, dict[str, Any]]  # the settings of each process that wrote to it
    rows: list[dict[str, Any]]
    torn: int  # lines that were cut short

    @cached_property
    def steps(self) -> dict[int, dict[str, Any]]:
        """The run as it stands: a resume replaces the steps from its first one on."""
        steps: dict[int, dict[str, Any]] = {}
        for row in self.rows:
            while steps and next(reversed(steps)) >= row["step"]:
                steps.popitem()
            steps[row["step"]] = row
        return steps

    def start_of(self, row: dict[str, Any]) -> dict[str, Any]:
        return self.starts.get(row["start"], {"settings": {}, "before": {}})


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}" if rank else folder


def rank_folders(folder: Path) -> dict[int, Path]:
    below = (re.fullmatch(r"rank-(\d+)", path.name) for path in folder.glob("rank-*"))
    ranks = sorted({0, *(int(match[1]) for match in below if match)})
    folders = {rank: rank_folder(folder, rank) for rank in ranks}
    return {rank: path for rank, path in folders.items() if (path / STARTS).is_file()}


def folder_of(path: Path) -> Path | None:
    folder = path.parent if path.name in (STARTS, STEPS) else path
    return folder if rank_folders(folder) else None


def read_record(folder: Path) -> Record:
    starts, torn_starts = _starts(folder)
    rows, torn = read_lines(folder / STEPS, {"step": int, "start": int, "state": dict})
    return Record(folder, starts, rows, torn + torn_starts)


def read_starts(folder: Path) -> dict[int, dict[str, Any]]:
    return _starts(folder)[0]


def _starts(folder: Path) -> tuple[dict[int, dict[str, Any]], int]:
    starts, torn = read_lines(folder / STARTS, {"format": int})
    for start in starts:
        if not 1 <= start["format"] <= FORMAT:
            raise InputError(
                f"{folder} has format {start['format']}, and this trainmem reads {FORMAT}; "
                "upgrade it."
            )
    starts, _ = read_lines(folder / STARTS, {"start": int, "settings": dict, "before": dict})
    return {start["start"]: start for start in starts}, torn


def read_lines(path: Path, fields: dict[str, type]) -> tuple[list[dict[str, Any]], int]:
    """The entries, which must have these fields, and how many lines were cut short."""
    entries, torn = [], 0
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except ValueError:
            if _is_torn(line):
                torn += 1
                continue
            entry = None
        if not isinstance(entry, dict) or not all(
            isinstance(entry.get(name), kind) for name, kind in fields.items()
        ):
            raise InputError(
                f"Line {number} of {path} was not written by trainmem.Recorder; check the path."
            )
        entries.append(entry)
    return entries, torn


def _is_torn(line: bytes) -> bool:
    """Does it begin as our lines do? After a power cut, the unwritten part reads as zeros."""
    written = line.partition(b"\0")[0]
    return any(written[: len(opening)] == opening[: len(written)] for opening in _OPENINGS)
