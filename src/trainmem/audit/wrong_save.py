"""Does the resume pick the newest save? With step-6.pt beside step-12.pt, many pick the older."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from trainmem.audit.outcome import AuditEvidence, Culprit
from trainmem.audit.result import AuditResult
from trainmem.audit.wording.excerpts import excerpts
from trainmem.launch.commands import Command
from trainmem.launch.events import Read, Saved, Synced
from trainmem.launch.process.copies import kind_of
from trainmem.launch.runs import Run
from trainmem.observe.places import Location
from trainmem.state.decision import Evidence

log = logging.getLogger(__name__)
_VERSION = re.compile(r"([-_.]v\d+| ?\(\d+\))(?=[./]|$)")
_BY_NUMBER = (
    "Choose the checkpoint by its step as a number: as text, 6 sorts after 12. Check also that a "
    "resumed run goes on with the numbering, and that any pointer to the latest moves."
)
_ONE_NAME = (
    "Let each save replace the file that the resume reads, or resume from the newest version. In "
    "Lightning, pass enable_version_counter=False to ModelCheckpoint."
)


@dataclass(frozen=True)
class WrongSave:
    read: str
    newest: str
    newest_after: int  # the update
    read_at: Location | None  # the user's line


class ReadsAnOlderSave(Exception):
    """The resume passes over the audited save, so there is nothing to compare."""

    def __init__(self, wrong: WrongSave, world_size: int) -> None:
        self.wrong = wrong
        self.world_size = world_size


def series(reference: Run, files: list[str], folder: Path) -> list[Saved]:
    """The saves of the same kind as these files that are still in the folder, the oldest first."""
    kinds = set(map(kind_of, files))
    by_update: dict[int, list[str]] = {}
    for save in reference.all(Saved):
        kept = [name for name in save.files if kind_of(name) in kinds and (folder / name).exists()]
        by_update.setdefault(save.update, []).extend(kept)
    return [Saved(update, names) for update, names in sorted(by_update.items()) if names]


def passed_over(newest: Saved, older: set[str], command: Command, resumed: Run) -> WrongSave | None:
    """Only a file of the same kind counts: last.pt may rightly be older than best.pt."""
    read = sorted({event.file for event in resumed.all(Read)})
    log.debug("The newest save is %s, and the resume read %s.", newest, read)
    for name in sorted(older.intersection(read)):
        rivals = [other for other in newest.files if _is_a_version_of(name, other)]
        is_named = any(Path(name).parts[0] in word for word in command.words)  # so it was meant
        if not (rivals or is_named):
            rivals = [other for other in newest.files if kind_of(other) == kind_of(name)]
        if rivals and set(read).isdisjoint(rivals):
            sync = resumed.first(Synced)
            read_at = sync.location if sync else None
            return WrongSave(name, rivals[0], newest.update, read_at)
    return None


def _is_a_version_of(name: str, other: str) -> bool:
    """As last-v1.pt is of last.pt, for a writer that never replaces a file of an earlier run."""
    return other != name and _VERSION.sub("", other) == name


def check_wrong_save(wrong: WrongSave, offset: int) -> list[AuditEvidence]:
    culprit = Culprit(
        carrier="other",
        path=wrong.read,
        confirmed=False,
        what="an older checkpoint",
        example="",
        reference=wrong.newest,
        resumed=wrong.read,
        fix=_ONE_NAME if _is_a_version_of(wrong.read, wrong.newest) else _BY_NUMBER,
        stage="not loaded",
        explanation=f"The resume reads {wrong.read}, though {wrong.newest} lies beside it, saved "
        f"after update {offset + wrong.newest_after}. All the work in between is done again.",
        loaded_at=wrong.read_at.line if wrong.read_at else None,
        excerpts=excerpts(None, wrong.read_at),
        wrong_checkpoint=True,
    )
    return [Evidence("no", culprits=[culprit])]


def uncompared(error: ReadsAnOlderSave, offset: int) -> AuditResult:
    saved_after = offset + error.wrong.newest_after
    return AuditResult(
        verdict="diverged",
        saved_after=saved_after,
        files=[error.wrong.read],
        compared=0,
        first_step=saved_after + 1,
        lost_at=saved_after + 1,
        differs=("weights",),
        world_size=error.world_size,
        evidence=check_wrong_save(error.wrong, offset),
    )
