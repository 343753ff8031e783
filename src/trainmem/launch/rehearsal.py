"""Where the kernel cannot confine a changed run, an unchanged one shows first if that is needed.

The *rehearsal* is diverted like the changed run, and goes as far. So a file that appears or changes
outside scratch meanwhile was written past the diversion, or by another job.

It lists the working folder and the paths that the command, or the running code's variables and
strings, name directly or through the environment. Hidden folders that nothing names are skipped,
and `listing` has the bounds. A file is taken for a log if another job writes to it too, or if the
script's printed output goes there.
"""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from trainmem.errors import InputError
from trainmem.launch.budget import OutOfRuns
from trainmem.launch.commands import Command
from trainmem.launch.events import Broken, Finished, Rehearsing
from trainmem.launch.listing import Listing, stamp_of
from trainmem.launch.plans import Options, Plan, RecordingPlan, RepairPlan, UndoneSavePlan
from trainmem.launch.process import confinement
from trainmem.launch.process.made import MadePaths
from trainmem.launch.protocol import output_mark
from trainmem.launch.runs import Run
from trainmem.observe.tracking import files
from trainmem.report.text import first_few

ENTRY_POINT = "trainmem.launch.process.rehearsing"
NO_CHANGED_RUN = "No run with a changed state was made"
_WITHOUT_LANDLOCK = f"{NO_CHANGED_RUN}, since this system has no Landlock to confine one"
_MOST_BEFORE_A_LOAD = 16  # updates, as for the capture of a CUDA graph
_LEAST_WAIT, _MOST_WAIT = 2.0, 60.0  # seconds, for another job to write to a file again
_BEFORE_THE_MARK = 2**20  # bytes of earlier output that a pipe may still have held


class Unsafe(OutOfRuns, InputError):
    """No changed run may start. The audit reports what it knows, as at the end of its budget."""


def updates_of(plan: Plan) -> int:
    """No fewer than the script makes in that changed run."""
    if isinstance(plan, RecordingPlan):
        return plan.at + (plan.most or plan.updates + plan.probe[0]) + 2
    assert isinstance(plan, RepairPlan | UndoneSavePlan)
    updates = plan.baseline.updates + 2
    if isinstance(plan, UndoneSavePlan):
        return plan.update + updates
    return updates + (_MOST_BEFORE_A_LOAD if plan.baseline.warm_up else 0)


class Rehearsal:
    def __init__(
        self, command: Command, options: Options, scratch: Path, tell: Callable[[str], None]
    ) -> None:
        self._tell = tell
        values = (word.rpartition("=")[2] for word in command.words)
        self._named = [Path(value) for value in values if value.startswith("/")]
        self._temporary = MadePaths(scratch).temporary
        self._allowed = [scratch, *confinement.library_caches()]
        if options.debug:
            self._allowed.append(Path(options.debug).resolve())
        self._listing: Listing | None = None
        self._began = 0.0
        self._between_ranks: set[Path] = set()  # changed while only some had begun
        self._by_python: set[Path] = set()  # written by a rank before it began

    def follow(self, run: Run) -> bool:
        """List the folders for each rank that waits to train. Returns True once all are done."""
        if waiting := [event for event in run.all(Rehearsing) if Path(event.paths).exists()]:
            for event in waiting:
                named, written = json.loads(Path(event.paths).read_bytes())
                self._named += map(Path, named + written)
                self._by_python.update(map(Path, written))
                self._allowed += map(Path, event.caches)
            # Anew each time, since a rank's writes are not diverted before it has got here.
            self._between_ranks.update(self._listing.changed() if self._listing else ())
            self._listing = Listing(Path(waiting[0].cwd), self._named, self._matters)
            self._began = time.monotonic()
            for event in waiting:
                Path(event.paths).unlink()
        return run.on_all_ranks(Finished)

    def _matters(self, path: Path) -> bool:
        if "__pycache__" in path.parts or any(map(path.is_relative_to, self._allowed)):
            return False
        return path not in self._temporary

    def objection(self, run: Run) -> str | None:
        """Why no changed run may follow this one, which is over."""
        if strays := self._strays(run):
            return (
                f"{_WITHOUT_LANDLOCK}, and something wrote to {first_few(strays, 3)} out of "
                "trainmem's sight during an unchanged run. If that is a native library or a "
                "program of the script's, send its output to {dir}, or pass --cwd {dir}. If it is "
                "another job, try again, or start in a folder that no job writes to."
            )
        if self._listing is None or run.failed or run.all(Broken):
            return (
                f"{_WITHOUT_LANDLOCK}, and the unchanged run that was to show what the script "
                "writes has failed. Native libraries and other programs must write in {dir}."
            )
        return None

    def _strays(self, run: Run) -> list[Path]:
        if (listing := self._listing) is None:
            return []
        lasted = time.monotonic() - self._began
        strays = [
            path
            for path in sorted({*listing.changed(), *(self._between_ranks - self._by_python)})
            if not (files.is_lock(path) or confinement.is_lock_table(path))
            if not _holds(path, listing.size_before(path), output_mark(run.folder))
        ]
        return self._left_alone(strays, min(max(lasted, _LEAST_WAIT), _MOST_WAIT))

    def _left_alone(self, paths: list[Path], seconds: float) -> list[Path]:
        """What goes on changing without the script is another job's, or our own output."""
        stamps = {path: stamp_of(path) for path in paths}
        if paths:
            self._tell(f"waiting to see if another job writes to {first_few(paths, 3)}")
        deadline = time.monotonic() + seconds
        while paths := [path for path in paths if stamp_of(path) == stamps[path]]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return paths


def _holds(path: Path, offset: int, mark: bytes) -> bool:
    """A wrapper may send what the script prints to a file, by `>` or through `tee`."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return mark in file.read(_BEFORE_THE_MARK)
    except OSError:
        return False
