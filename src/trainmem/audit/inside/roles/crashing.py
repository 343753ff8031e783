"""The roles of `--crash`: copy {dir} at each change during a save, and resume from such a copy."""

import fcntl
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from trainmem.audit.inside.roles.base import Role
from trainmem.audit.inside.sync.after_load import AfterLoad
from trainmem.audit.inside.sync.base import SyncPoint
from trainmem.launch import plans
from trainmem.launch.events import Changing, Finished, Loaded
from trainmem.launch.process.copies import copy_folder, kind_of
from trainmem.launch.process.identity import Process
from trainmem.launch.protocol import STATES
from trainmem.observe.discovery.frames import users_line
from trainmem.observe.discovery.live import Live
from trainmem.observe.fingerprint import take
from trainmem.observe.tracking import files
from trainmem.observe.tracking.lines import Tracer
from trainmem.observe.tracking.passes import data_in
from trainmem.state.carriers import TABLE, Key
from trainmem.state.checksums import checksum
from trainmem.state.fingerprint import Entry

_LATE = 1.0  # seconds for which other ranks and threads are held, so that a missing wait shows
_QUIET = 2 * _LATE  # seconds without a change, after which a save in the background is done


class Copier(Role):
    """Trains through the save that follows the audited one."""

    def __init__(self, process: Process, tracer: Tracer, plan: plans.CopyingPlan) -> None:
        super().__init__(process, SyncPoint(process, tracer))
        self._plan = plan
        self._states = process.launch.file(STATES)
        self._states.mkdir(exist_ok=True)
        self._seen = process.launch.file("next-save")
        self._active = process.launch.file("last-change")
        self._is_copying = False
        self._held: set[int] = set()  # threads
        self._moving = threading.local()
        process.observer.saves.locating = False
        files.subscribe(process.observer.patches, self._on_file)

    def on_update_begun(self, number: int) -> None:
        under_way = self.process.observer.saves.calls.under_way
        if number == self._plan.after + 1:
            self._wait_for_quiet(self._plan.in_background)
            self._is_copying = True
        elif self._seen.exists() and number > int(self._seen.read_text() or number) + 1:
            self._wait_for_quiet(self._plan.in_background or bool(under_way))
            self.process.channel.halt(Finished())

    def _wait_for_quiet(self, may_be_writing: bool) -> None:
        since = time.time()
        while may_be_writing:
            time.sleep(0.05)
            since = max(since, self._active.stat().st_mtime if self._active.exists() else 0)
            under_way = self.process.observer.saves.calls.under_way
            may_be_writing = bool(under_way) or time.time() - since < _QUIET

    def _on_file(self, operation: files.Operation, path: Path) -> None:
        launch = self.process.launch
        if operation == "rename":
            self._moving.source = path
        if operation == "read" or not path.is_relative_to(launch.dir):
            self._moving.is_atomic = operation == "rename"
            return
        # A rename comes as three operations, and an append or a link as two.
        is_atomic = getattr(self._moving, "is_atomic", False)
        continues = is_atomic and operation in ("overwrite", "write")
        starts = operation in ("rename", "append to", "make a hard link to")
        self._moving.is_atomic = starts or (continues and operation == "overwrite")
        with files.untold():
            self._active.touch()
            if not self._is_copying or operation in ("overwrite", "append to", "rename"):
                self._moving.is_append = operation == "append to"
                return
            (name,) = launch.names([path])
            if continues and getattr(self._moving, "is_append", False) and not self._is_read(name):
                return  # a log
            self._hold_back()
            if operation == "write" and self._is_read(name) and not self._seen.exists():
                self._seen.write_text(str(self.process.observer.updates.count))
            in_pieces = operation == "write" and not continues and not files.writes_whole()
            verb = "rename" if continues else operation
            self.send(Changing(self._copy(), verb, name, in_pieces, users_line()))
            if continues and (source := vars(self._moving).pop("source", None)):
                self._copy_if_unflushed(source, name)

    def _copy_if_unflushed(self, source: Path, name: str) -> None:
        """A file that is renamed while it is open gets the rest of its content only later."""
        if not _open_for_writing(source):
            return
        number = self._copy()
        copy = self._states / str(number)
        if source.is_relative_to(self.process.launch.dir):
            (copy / source.relative_to(self.process.launch.dir)).replace(copy / name)
        elif source.is_dir():
            shutil.copytree(source, copy / name, symlinks=True, dirs_exist_ok=True)
        else:
            _copy_apart(source, copy / name)
        self.send(Changing(number, "close", name, False, users_line()))

    def _is_read(self, name: str) -> bool:
        kind = kind_of(name)
        return any(read == kind or read.startswith(f"{kind}/") for read in self._plan.kinds)

    def _hold_back(self) -> None:
        is_first = not self.process.rank and self.process.observer.thread.is_current()
        if not (is_first or self._held):
            self._held.add(threading.get_ident())
            time.sleep(_LATE)

    def _copy(self) -> int:
        with self.process.launch.file("copying").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            number = len(list(self._states.iterdir()))
            folder = Path(self.process.launch.dir)
            copy = self._states / str(number)
            while True:
                try:
                    copy_folder(folder, copy)
                    for file in _open_for_writing(folder):  # a link would go on growing
                        _copy_apart(file, copy / file.relative_to(folder))
                    return number
                except (shutil.Error, FileNotFoundError):  # another rank has just moved a file
                    shutil.rmtree(copy)
                    if shutil.disk_usage(self._states).free < 2**20:
                        raise


def _open_for_writing(place: Path) -> list[Path]:
    """This process's files that are this place, or under it. Their end may still be in a buffer."""
    paths = []
    for entry in list(Path("/dev/fd").iterdir()):
        descriptor = int(entry.name)
        with suppress(OSError):  # it has been closed since
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                paths.append(files.open_file(descriptor).resolve())
    return [path for path in paths if path.is_relative_to(place) and path.is_file()]


def _copy_apart(file: Path, copy: Path) -> None:
    copy.unlink(missing_ok=True)
    shutil.copy2(file, copy)


class Restart(Role):
    """Says from what state the resume goes on."""

    def __init__(self, process: Process, tracer: Tracer, plan: plans.RestartPlan) -> None:
        super().__init__(process, AfterLoad(process, tracer, plan), plan.baseline)

    def at_sync(self, module: nn.Module | None, inputs: Any) -> Any:
        live = self.live()
        entries = [entry for entry in take(live).values() if self._tells_saves_apart(entry, live)]
        batch = Entry(Key("data", "batch"), "position", "per rank", True, checksum(data_in(inputs)))
        self.send(Loaded([*entries, batch]))
        return inputs

    def _tells_saves_apart(self, entry: Entry, live: Live) -> bool:
        saved = self.reference.fingerprint.get(entry.key)
        if entry.role != "state" and saved and not saved.moved:
            return False
        if entry.role == "generator" or TABLE[entry.key.carrier].is_saved:
            return True
        variable = live.variables.get(entry.key.owner)
        return bool(variable and variable.users and saved and saved.whole_number is not None)
