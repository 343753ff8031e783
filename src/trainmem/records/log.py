"""A record on disk: a folder of two append-only files of JSON lines."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmem.errors import InputError

FORMAT = 1
STARTS, STEPS = "starts.jsonl", "steps.jsonl"


def append(path: Path, entry: dict[str, Any]) -> None:
    """One unbuffered write a line: a kill cannot lose a line that was logged."""
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(entry, default=str).encode() + b"\n")


def end_torn_line(path: Path) -> None:
    """A full disk or a power cut may leave half a line, which must not swallow the next."""
    if path.exists() and path.stat().st_size:
        with path.open("ab+") as file:
            file.seek(-1, 2)
            if file.read() != b"\n":
                file.write(b"\n")


@dataclass(frozen=True)
class Record:
    starts: dict[int, dict[str, Any]]  # the settings of each process that wrote to it
    rows: list[dict[str, Any]]
    torn: int  # lines that were cut short

    @property
    def steps(self) -> dict[int, dict[str, Any]]:
        """The run as it stands: a resume replaces the steps from its first one on."""
        steps: dict[int, dict[str, Any]] = {}
        for row in self.rows:
            while steps and next(reversed(steps)) >= row["step"]:
                steps.popitem()
            steps[row["step"]] = row
        return steps


def folder_of(path: Path) -> Path | None:
    folder = path.parent if path.name in (STARTS, STEPS) else path
    return folder if (folder / STARTS).is_file() else None


def read_record(folder: Path) -> Record:
    starts, torn_starts = _lines(folder / STARTS, {"format": int})
    for start in starts:
        if start["format"] != FORMAT:
            raise InputError(
                f"{folder} has format {start['format']}, and this trainmem reads {FORMAT}; "
                "upgrade it."
            )
    starts, _ = _lines(folder / STARTS, {"start": int, "settings": dict, "before": dict})
    rows, torn = _lines(folder / STEPS, {"step": int, "start": int, "state": dict})
    return Record({start["start"]: start for start in starts}, rows, torn + torn_starts)


def _lines(path: Path, fields: dict[str, type]) -> tuple[list[dict[str, Any]], int]:
    entries, torn = [], 0
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entry = json.loads(line)
        except ValueError:
            if line.count(b"{") > line.count(b"}") or not line.strip():
                torn += bool(line.strip())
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
