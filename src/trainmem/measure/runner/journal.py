"""Finished work on disk, so that the same call goes on where the last one stopped."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from trainmem.errors import InputError
from trainmem.files import to_json, write_atomically
from trainmem.measure.results.folder import (
    JOURNAL,
    JOURNAL_FORMAT,
    JOURNAL_VERSION,
    PARTS,
    check_free,
    read_versioned,
)
from trainmem.measure.runner.seeds import FinishedBlock
from trainmem.state import old_formats
from trainmem.state.ranks import gathered, lockstep_rank


class Journal:
    """Parts by cell, and notes of what was chosen by timing. Without a folder it is memory only."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.writes = True  # of ranks that measure together, only the first does
        self.identity: dict[str, Any] = {}
        self.notes: dict[str, Any] = {}
        self._parts: dict[str, list[FinishedBlock]] = {}

    def note(self, name: str, value: Any) -> None:
        self.notes[name] = value
        self.flush()

    def flush(self) -> None:
        if self.folder is not None and self.writes:
            header = {"format": JOURNAL_FORMAT, "format_version": JOURNAL_VERSION}
            content = {**header, "identity": self.identity, "notes": self.notes}
            write_atomically(self.folder / JOURNAL, to_json(content))

    def parts(self, cell: str = "") -> list[FinishedBlock]:
        if cell not in self._parts:
            files = self._home(cell).glob(PARTS) if self.folder else ()
            self._parts[cell] = [_read_part(file) for file in files]
        return sorted(self._parts[cell], key=lambda part: part[:2])

    def add(self, part: FinishedBlock, cell: str = "") -> None:
        self.parts(cell)
        if self.folder is not None and self.writes:
            if not (self.folder / JOURNAL).exists():
                self.flush()
            write_atomically(self._file(part, cell), _part_bytes(part))
        self._parts[cell].append(part)

    def drop(self, seed: int, cell: str = "") -> None:
        # From the end, so that an interruption leaves no gap.
        for part in reversed(self.parts(cell)):
            if part.seed == seed and self.folder is not None and self.writes:
                self._file(part, cell).unlink()
        self._parts[cell] = [part for part in self._parts[cell] if part.seed != seed]

    def _home(self, cell: str) -> Path:
        assert self.folder is not None
        return (self.folder / JOURNAL).parent / cell

    def _file(self, part: FinishedBlock, cell: str) -> Path:
        return self._home(cell) / f"seed-{part.seed}-from-{part.start}.parquet"


@contextmanager
def opened_together(out: str | Path | None, identity: Mapping[str, Any]) -> Iterator[Journal]:
    """The first rank opens it, and the others get a copy of its journal, or of its error."""
    with ExitStack() as stack:
        outcome: Journal | Exception | None = None
        if not lockstep_rank():
            try:
                outcome = stack.enter_context(opened(out, identity))
                outcome.parts()
            except (InputError, OSError) as error:
                outcome = error
        first = gathered(outcome)[0]
        if not isinstance(first, Journal):
            raise first or AssertionError
        first.writes = not lockstep_rank()
        yield first


@contextmanager
def opened(out: str | Path | None, identity: Mapping[str, Any]) -> Iterator[Journal]:
    """Lock the folder, and refuse it if it holds work of another `identity`."""
    if out is None:
        yield Journal()
        return
    journal, file = Journal(Path(out)), Path(out) / JOURNAL
    journal.identity = json.loads(to_json(identity))
    # Before anything is made in the folder, see that its files are ours.
    if file.exists():
        read_versioned(file, JOURNAL_FORMAT, JOURNAL_VERSION)
    else:
        check_free(Path(out))
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(file.with_suffix(".lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {out}; wait for it, or use another folder."
        ) from None
    with lock:
        if not (file.exists() and any(file.parent.rglob(PARTS))):
            check_free(Path(out))  # without its parts, a result cannot be shown to be this run's
        else:
            stored = old_formats.journal(read_versioned(file, JOURNAL_FORMAT, JOURNAL_VERSION))
            if changed := differences(stored["identity"], journal.identity):
                raise changed_since(out, "; ".join(changed))
            journal.notes = stored["notes"]
        if file.exists():
            journal.flush()
        yield journal


def changed_since(out: str | Path, what: str) -> InputError:
    return InputError(
        f"{out} holds a run that differs from this one ({what}); undo the change to continue "
        "it, or use another folder."
    )


def differences(stored: Any, wanted: Any, path: str = "") -> list[str]:
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return [] if stored == wanted else [f"{path} was {stored!r} and is now {wanted!r}"]
    return [
        line
        for name in {**stored, **wanted}
        for line in differences(stored.get(name), wanted.get(name), f"{path}.{name}".lstrip("."))
    ]


def _part_bytes(part: FinishedBlock) -> bytes:
    about = {name: value for name, value in part._asdict().items() if name != "frame"}
    table, buffer = pa.Table.from_pandas(part.frame, preserve_index=False), io.BytesIO()
    metadata = {**table.schema.metadata, b"trainmem": to_json(about).encode()}
    pq.write_table(table.replace_schema_metadata(metadata), buffer)
    return buffer.getvalue()


def _read_part(file: Path) -> FinishedBlock:
    try:
        table = pq.read_table(file)
        about = json.loads(table.schema.metadata[b"trainmem"])
        about["facts"] = old_formats.seed_facts(about["facts"])
        return FinishedBlock(frame=table.to_pandas(), **about)
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged; delete it, and that work is done again.") from error
