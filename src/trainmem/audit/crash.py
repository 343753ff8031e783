"""`--crash`: for each moment of a save, what would the resume do?"""

import os
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainmem.audit.alignment import Aligned
from trainmem.audit.outcome import Crash, CrashOutcome, CrashPoint
from trainmem.launch import failures, plans
from trainmem.launch.budget import OutOfRuns, ran_out
from trainmem.launch.commands import Command
from trainmem.launch.events import Changing, Endangered, Finished, Loaded
from trainmem.launch.launcher import Order
from trainmem.launch.process.copies import copy_folder, kind_of
from trainmem.launch.protocol import STATES
from trainmem.launch.runs import Run
from trainmem.report.text import counted
from trainmem.state.carriers import TABLE, Key
from trainmem.state.decision import Evidence, decide
from trainmem.state.fingerprint import Fingerprint, compare

MOST_RESUMES = 48
_SMALL = 4096  # bytes; such a file, which may name the latest save, is also tried empty
_HASHED = 2**24  # bytes; a larger file goes by its size and its time
State = dict[int, Fingerprint]  # by rank


@dataclass(frozen=True)
class _Moment:
    folder: Path
    at: str
    during: str
    cut: tuple[str, Path, int] | None = None  # a file, the whole that it becomes, and its size now

    def key(self) -> frozenset[tuple[str, object]]:
        files = self.folder.rglob("*")
        content = {str(path.relative_to(self.folder)): _content(path) for path in files}
        if self.cut:
            content[self.cut[0]] = ("cut", self.cut[2])
        return frozenset(content.items())


def _content(path: Path) -> object:
    if path.is_symlink() or path.is_dir():
        return str(path.readlink()) if path.is_symlink() else "folder"
    status = path.stat()
    if status.st_size > _HASHED:
        return status.st_size, status.st_mtime_ns
    return status.st_size, zlib.crc32(path.read_bytes())


def caution_on_only_copy(aligned: Aligned) -> list[str]:
    kinds = set(map(kind_of, aligned.read))
    for event in aligned.reference.all(Endangered):
        if kind_of(event.name) in kinds:
            verb = "deletes" if event.operation == "delete" else "overwrites"
            how = "before it has a new one" if event.operation == "delete" else "in place"
            line = event.location.line if event.location else "The script"
            return [
                f"{line} {verb} the only checkpoint, {event.name}, {how}, so a kill in mid-save "
                "may leave none. Write to another name, and then os.replace it; --crash tests that."
            ]
    return []


def try_kills(aligned: Aligned) -> Crash:
    try:
        return _try_kills(aligned)
    except OutOfRuns:
        return Crash("unknown", [], ran_out(aligned.launcher.budget, "the kills were tried"))


def _try_kills(aligned: Aligned) -> Crash:
    launcher, task = aligned.launcher, aligned.task
    if task.signal or launcher.options.resize:
        return Crash("unknown", [], "Kills are tried on one layout, and without --signal.")
    point = aligned.reference.sync.point
    kinds = sorted(set(map(kind_of, aligned.read)))
    plan = plans.CopyingPlan(point.update, kinds, bool(point.trigger))
    purpose = "training, with a copy of the folder at each change in the next save"
    run = launcher.run(
        Order(purpose, task.train, task.start, plan, lambda run: bool(run.first(Finished)))
    )
    failures.finished(launcher, task.train, run)
    changes = sorted(run.all(Changing), key=lambda change: change.state)
    states = Path(run.folder, STATES)
    copy_folder(launcher.dir, states / "last")
    if not any(change.operation in ("write", "rename") for change in changes):
        reason = f"No save followed the one after update {point.update}; let the script save twice."
        return Crash("unknown", [], reason)
    moments: dict[object, _Moment] = {}
    for moment in _moments(states, changes):
        moments.setdefault(moment.key(), moment)
    unseen = _written_unseen(states / str(changes[0].state), states / "last", kinds, changes)
    last = _Moment(states / "last", _line(changes[-1]), "after the save")
    return _judged(aligned, list(moments.values()), last, unseen)


def _written_unseen(before: Path, after: Path, kinds: list[str], changes: list[Changing]) -> str:
    """Why the moments are not all known, if what a resume reads has changed at none of them."""
    written = [change.name for change in changes if change.operation in ("write", "rename")]
    renamed = [change.name for change in changes if change.operation == "rename"]
    for path in sorted(after.rglob("*")):
        name = path.relative_to(after)
        if not (kind_of(str(name)) in kinds or path.is_symlink()):
            continue
        is_seen = str(name) in written or any(map(name.is_relative_to, renamed))
        old = before / name
        if not is_seen and (not os.path.lexists(old) or _content(old) != _content(path)):
            return (
                f"{name} is written by another program, such as cp or mv, so the audit cannot see "
                "what a kill would leave of it. Write a draft from Python, and os.replace it."
            )
    return ""


def _line(change: Changing) -> str:
    return change.location.line if change.location else "a line inside a library"


def _moments(states: Path, changes: list[Changing]) -> Iterator[_Moment]:
    folders = [*(states / str(change.state) for change in changes), states / "last"]
    yield _Moment(folders[0], _line(changes[0]), "before the save")
    for index, change in enumerate(changes):
        versions = [folder / change.name for folder in folders[index + 1 :]]
        whole = max(
            filter(Path.is_file, versions), key=lambda file: file.stat().st_size, default=None
        )
        if change.in_pieces and whole and not whole.is_symlink() and (size := whole.stat().st_size):
            for length in {size // 2, 0 if size < _SMALL else size // 2}:
                cut = (change.name, whole, length)
                yield _Moment(folders[index], _line(change), f"while {change.name} is written", cut)
        verbs = {"write": "made", "rename": "moved into place", "delete": "deleted"}
        after = f"after {change.name} is {verbs.get(change.operation, 'changed')}"
        yield _Moment(folders[index + 1], _line(change), after)


def _judged(aligned: Aligned, moments: list[_Moment], last: _Moment, unseen: str) -> Crash:
    final = last.key()
    first, *between = (
        moment for moment in moments if moment.key() != final or moment is moments[0]
    )
    tried = between
    launcher = aligned.launcher
    most = min(MOST_RESUMES, launcher.runs_left - 2)
    if len(between) > most:
        tried = [between[index * len(between) // most] for index in range(most)]
        launcher.budget_ended |= most < MOST_RESUMES
    launcher.tell(f"the save leaves {counted(len(between), 'state')} between the old and the new")
    old, new = (_resumed(aligned, moment) for moment in (first, last))
    if old is None or new is None or not _differing(old, new):
        reason = (
            "The resume does not go on from each of two saves in a row, so a kill between them was "
            "not tried."
        )
        return Crash("unknown", [], reason)
    outcomes: list[CrashOutcome] = ["old"]
    for moment in tried:
        outcomes.append(outcome_of(_resumed(aligned, moment), old, new))
        launcher.tell(f"a kill {moment.during}: {outcomes[-1]}")
    outcomes.append("new")
    pairs = zip([first, *tried, last], outcomes, strict=True)
    points = [CrashPoint(moment.at, outcome, moment.during) for moment, outcome in pairs]
    return check_kills(points, len(tried), len(between), unseen)


def check_kills(points: list[CrashPoint], tried: int, states: int, unseen: str = "") -> Crash:
    """`points` are the folder before the save, after it, and in `tried` of its other `states`.

    `unseen` says why there may be yet more states.
    """
    evidence: list[Evidence[CrashPoint]] = [
        Evidence("yes" if point.outcome in ("old", "new") else "no") for point in points
    ]
    gaps = [unseen] if unseen else []
    if tried < states:
        gaps.append(f"Only {tried} of the folder's {states} states in mid-save were tried.")
    evidence += [Evidence("unknown", gap) for gap in gaps]
    return Crash(decide(evidence).restored, points, " ".join(gaps))


def _resumed(aligned: Aligned, moment: _Moment) -> State | None:
    """None if it fails, and empty if it finds that training is over."""
    launcher = aligned.launcher
    shutil.rmtree(launcher.dir)
    copy_folder(moment.folder, launcher.dir)
    if moment.cut:
        name, whole, length = moment.cut
        (file := launcher.dir / name).unlink(missing_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(whole, file)
        os.truncate(file, length)
    baseline, functions, sites, _ = aligned.resuming_fields()
    plan = plans.RestartPlan(baseline, functions, sites, [])
    purpose = f"resuming from the folder as it is {moment.during}"
    order = Order(purpose, _command(aligned), launcher.dir, plan, _has_loaded, may_fail=True)
    run = launcher.run(order)
    failures.unbroken(aligned.task.resume, run)
    if run.failed and not _has_loaded(run):
        return None
    return {rank: events[0].fingerprint for rank, events in run.by_rank(Loaded).items()}


def _has_loaded(run: Run) -> bool:
    return run.on_all_ranks(Loaded)


def _command(aligned: Aligned) -> Command:
    """{checkpoint} stands for the newest path of its kind, which a requeue would take."""
    resume, folder = aligned.task.resume, aligned.launcher.dir
    if not resume.takes_checkpoint:
        return resume
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    alike = [name for name in names if kind_of(name) == kind_of(aligned.checkpoint_name)]
    newest = max(alike, key=lambda name: list(map(int, re.findall(r"\d+", name))), default=None)
    return resume.with_checkpoint(newest or aligned.checkpoint_name)


def _differing(first: State, second: State) -> set[tuple[int, Key]]:
    """With its rank, each key that has another value in the two, or that only one has."""
    return {
        (rank, key)
        for saved, now in ((first, second), (second, first))
        for rank, fingerprint in saved.items()
        for mismatch in compare(fingerprint, now.get(rank, {}))
        for key in mismatch.keys
    }


def outcome_of(state: State | None, old: State, new: State) -> CrashOutcome:
    """Compare a resume's state with those from the save before the kill and the save after it."""
    if state is None:
        return "cannot start"
    if not state:
        return "mixed" if new else "new"
    not_old = _differing(old, state)
    not_new = _differing(new, state)
    sides: dict[str, set[str]] = defaultdict(set)  # by carrier
    for place in _differing(old, new):
        rank, key = place
        is_neither = place in not_old and place in not_new
        if is_neither and not TABLE[key.carrier].is_saved:
            continue  # a generator that is never loaded, or a counter, differs in every resume
        if key not in state.get(rank, {}):
            sides[key.carrier].add("absent")
        elif is_neither:
            sides[key.carrier].add("neither")
        else:
            sides[key.carrier].add("new" if place in not_old else "old")
    every = set().union(*sides.values())
    has_no_moments = sides["optimizer"] <= {"absent"}
    if sides["weights"] == {"neither"} and "new" not in every and has_no_moments:
        return "starts over"
    if every in ({"old"}, {"neither"}):  # the second is a still older save
        return "old"
    return "new" if every == {"new"} else "mixed"
