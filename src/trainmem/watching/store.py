"""What a watched job adds to its record: fingerprints and verdicts. This imports no torch.

Each rank has its own `saves.jsonl`, a file in `saves/` for each save, and one in `resumes/` for
each start that may be a resume. All ranks give a start the same number.
"""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainmem import privacy
from trainmem.errors import InputError
from trainmem.records import log

FORMAT = 2  # format 1 has the script's private strings in its paths
SAVES = "saves.jsonl"
# A difference in "state" is a loss. A "position" belongs to a source of data.
Role = Literal["state", "generator", "position", "plain"]


@dataclass
class Part:
    """What one live object holds of one carrier."""

    carrier: str
    path: str
    role: Role
    labels: list[str]  # every way in which the script reaches it
    type_name: str
    sums: dict[str, str] = field(default_factory=dict)
    still: list[str] = field(default_factory=list)  # the names that training has not changed
    unsettled: list[str] = field(default_factory=list)  # those that change before the next pass
    fresh: str | None = None  # of a generator or a position, where training first began
    count: int | None = None  # a position's value

    @property
    def has_moved(self) -> bool:
        return len(self.still) < len(self.sums)


@dataclass
class Loader:
    """An iterator of a DataLoader, in the middle of an epoch."""

    yielded: int
    left: int | None
    restarts: bool  # its sampler is one of torch's, which cannot begin in the middle


@dataclass
class View:
    """A fingerprint of all live state, at one moment on one rank."""

    parts: list[Part]
    sharded: list[str]  # the carriers of which this rank has only a share
    loaders: list[Loader]
    batch: str | None = None  # at a pass: a checksum of its inputs

    @cached_property
    def by_place(self) -> dict[tuple[str, str], Part]:
        return {(part.carrier, part.path): part for part in self.parts}

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "View":
        parts = [Part(**part) for part in stored["parts"]]
        loaders = [Loader(**loader) for loader in stored["loaders"]]
        return cls(parts, stored["sharded"], loaders, stored["batch"])


class SaveId(NamedTuple):
    start: int
    step: int
    passes: int  # backward passes since that step


@dataclass
class Saved:
    """One line of `saves.jsonl`. A later line for the same save replaces it."""

    id: SaveId
    ranks: int
    weights: str  # one checksum of them all
    is_whole: bool  # the optimizer's state was asked for
    files: list[str] = field(default_factory=list)
    is_written: bool = False  # a call that writes it has returned


@dataclass
class Verdict:
    """One rank's, on one start."""

    ranks: int
    save: SaveId | None = None  # None if no fingerprint fits
    has_moments: bool = False  # the optimizer had state before its first step
    lost: list[tuple[str, str]] = field(default_factory=list)  # carrier and path
    apart: list[str] = field(default_factory=list)  # plain values that differ
    open: list[str] = field(default_factory=list)  # what could not be compared, and why
    later: int | None = None  # the step of a newer save that was finished


class Store:
    """One rank's files."""

    def __init__(self, record: Path, rank: int) -> None:
        self.record = record
        self.rank = rank
        self.folder = log.rank_folder(record, rank)

    def of_rank(self, rank: int) -> "Store":
        return Store(self.record, rank)

    def last_start(self) -> int:
        return max(log.read_starts(self.folder), default=0)

    def note(self, saved: Saved) -> None:
        log.append(self.folder / SAVES, {"format": FORMAT, **vars(privacy.masked_data(saved))})

    def saves(self) -> dict[SaveId, Saved]:
        """Oldest first."""
        saves = {}
        for entry in log.read_lines(self.folder / SAVES, {"format": int, "id": list})[0]:
            save = SaveId(*entry["id"])
            saves[save] = Saved(**{**self._checked(entry), "id": save})
        return dict(privacy.masked_data(saves))

    def _view_file(self, save: SaveId, moment: str) -> Path:
        return self.folder / "saves" / f"{'-'.join(map(str, save))}-{moment}.json"

    def keep_view(self, save: SaveId, moment: Literal["save", "pass"], view: View) -> None:
        self._write(self._view_file(save, moment), view)

    def view(self, save: SaveId, moment: Literal["save", "pass"]) -> View | None:
        """At the save itself, or at the first training pass after it if the job lived that long."""
        stored = self._read(self._view_file(save, moment))
        return View.of(privacy.map_texts(privacy.respelled, stored)) if stored else None

    def keep_verdict(self, start: int, verdict: Verdict) -> None:
        self._write(self.folder / "resumes" / f"{start}.json", verdict)

    def verdict(self, start: int) -> Verdict | None:
        if not (stored := self._read(self.folder / "resumes" / f"{start}.json")):
            return None
        save = SaveId(*stored["save"]) if stored["save"] else None
        return Verdict(**{**stored, "save": save, "lost": list(map(tuple, stored["lost"]))})

    def verdicts(self, start: int, ranks: int) -> dict[int, Verdict]:
        """Of all ranks that have given one."""
        found = {rank: self.of_rank(rank).verdict(start) for rank in range(ranks)}
        return {rank: verdict for rank, verdict in found.items() if verdict}

    def claim(self, start: int) -> bool:
        """True for the one rank that gets to tell the job's log."""
        (self.record / "resumes").mkdir(exist_ok=True)
        try:
            (self.record / "resumes" / f"{start}.told").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def mark_ended(self, start: int) -> None:
        (self.record / "resumes" / f"{start}.ended").touch()

    def ended(self) -> set[Path]:
        """A file for each start that `strict` has ended."""
        return set(self.record.glob("resumes/*.ended"))

    def row(self, start: int, step: int) -> dict[str, Any] | None:
        opening = f'{{"step": {step}, "start": {start},'.encode()
        if not (path := self.folder / log.STEPS).exists():
            return None
        with path.open("rb") as lines:
            whole = (line for line in lines if line.startswith(opening) and line.endswith(b"}}\n"))
            row: dict[str, Any] | None = next(map(json.loads, whole), None)
        return row and privacy.map_texts(privacy.respelled, row)

    def _write(self, path: Path, content: Any) -> None:
        """A kill leaves the whole file or none. Waiting for the disk would cost the job time."""
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"format": FORMAT, **_fields(content)}, default=_fields))
        draft.replace(path)

    def _read(self, path: Path) -> dict[str, Any] | None:
        try:
            return self._checked(json.loads(path.read_bytes()))
        except (FileNotFoundError, json.JSONDecodeError):  # a power cut may leave it empty
            return None

    def _checked(self, entry: dict[str, Any]) -> dict[str, Any]:
        if (version := entry.pop("format")) > FORMAT:
            raise InputError(
                f"{self.folder} has fingerprints of format {version}, and this trainmem reads "
                f"{FORMAT}; upgrade it."
            )
        if version == 1 and "lost" in entry:  # a verdict, which `report` shows without the source
            entry = privacy.map_texts(privacy.respelled, entry)
            entry = privacy.map_texts(privacy.without_odd_names, entry)
        return entry


def _fields(content: Any) -> dict[str, Any]:
    return {each.name: getattr(content, each.name) for each in fields(content)}
