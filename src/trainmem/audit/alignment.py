"""Gets a reference and a resume that start from the same save, or says why there are none."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from trainmem.audit.commands import Command
from trainmem.audit.launcher import Launcher
from trainmem.audit.runs import Run
from trainmem.errors import InputError

_ATTEMPTS = 3


@dataclass(frozen=True)
class Task:
    train: Command
    resume: Command
    start: Path | None  # what {dir} holds when training starts
    after: int
    steps: int | None


@dataclass(frozen=True)
class Aligned:
    launcher: Launcher
    task: Task
    reference: Run
    after: int
    sites: list[list[str]]  # that the reference was told of

    @property
    def checkpoint(self) -> Path:
        return Path(self.reference.folder, "checkpoint")

    @property
    def _against_reference(self) -> dict[str, Any]:
        reference = self.reference
        return {
            "reference": reference.folder,
            "rows": len(reference.rows),
            "ends": not reference.events["bounded"],
            "sites": reference.anchor["sites"],
        }

    def resume(self, purpose: str, *enough: Any, **settings: Any) -> Run:
        functions = sorted({function for function, *_ in self.reference.anchor["lines"]})
        settings |= {"resuming": True, "functions": functions, **self._against_reference}
        settings["rows"] += self.reference.anchor["within_update"]  # which a resume does again
        return self.launcher.run(purpose, self.task.resume, self.checkpoint, *enough, **settings)

    def train(self, purpose: str, *enough: Any, **settings: Any) -> Run:
        settings |= {"after": self.after, **self._against_reference, "sites": self.sites}
        return self.launcher.run(purpose, self.task.train, self.task.start, *enough, **settings)


class NoSave(InputError):
    """Training wrote no checkpoint that an update follows."""


def align(launcher: Launcher, task: Task) -> tuple[Aligned, Run]:
    """If the resume does not read the first save, move on to one that it can read."""
    after = task.after
    for attempts_left in reversed(range(_ATTEMPTS)):
        aligned = _train(launcher, task, after, [])
        if (anchor := aligned.reference.anchor)["within_update"] and anchor["new_site"]:
            # After the save it trained from another line, or in another mode, than ever before.
            aligned = _train(launcher, task, after, anchor["sites"])
        reference = aligned.reference
        resumed = aligned.resume("resuming", _has_read_nothing)
        better = _better_save(reference, resumed)
        if better is None or not attempts_left:
            break
        after = better
    _check_resume(launcher, task, reference, resumed)
    return aligned, resumed


def _train(launcher: Launcher, task: Task, after: int, sites: list[list[str]]) -> Aligned:
    run = launcher.run(
        "training", task.train, task.start, after=after, steps=task.steps, sites=sites
    )
    _check_reference(launcher, task, run)
    return Aligned(launcher, task, run, after, sites)


def _has_read_nothing(run: Run) -> bool:
    return bool(run.anchor) and not run.anchor["files"]


def _read_audited_save(reference: Run, resumed: Run) -> bool:
    read = set(resumed.anchor.get("files", ()))
    known = {name for save in reference.events["save"] for name in save["files"]}
    # A name that training never wrote is a copy or a link that a wrapper made.
    return bool(read & set(reference.anchor["files"]) or (read and not read & known))


def _better_save(reference: Run, resumed: Run) -> int | None:
    if _read_audited_save(reference, resumed):
        return None
    audited, read = reference.anchor, set(resumed.anchor.get("files", ()))
    saves = [save for save in reference.events["save"] if save["update"]]
    later = [save for save in saves if save["update"] > audited["update"]]
    if read:
        earlier = [save for save in reversed(saves) if save["update"] < audited["update"]]
        fitting = [save for save in later + earlier if read & set(save["files"])]
    else:
        fitting = [save for save in later if _kinds(save) - _kinds(audited)]
    fitting = [save for save in fitting if save["update"] < reference.rows[-1]["update"]] or (
        fitting if reference.events["bounded"] else []
    )
    return fitting[0]["update"] if fitting else None


def _kinds(save: dict[str, Any]) -> set[str]:
    return {"".join(c for c in name if not c.isdigit()) for name in save["files"]}


def fail(message: str, run: Run, kind: type[InputError] = InputError) -> NoReturn:
    ending = "".join(f"\n  | {line}" for line in run.output.splitlines())
    raise kind(f"{message} Its output ends:{ending}" if ending else message)


def check_finished(launcher: Launcher, command: Command, run: Run) -> None:
    if broken := run.first("broken"):
        raise InputError(
            f"The watcher failed inside the {command.role} command. This is a bug in trainmem, "
            f"not in the script:\n{broken['reason']}"
        )
    if run.hung:
        fail(
            f"The {command.role} command made no update for {launcher.timeout:g} s and was "
            "stopped; raise --timeout if it is only slow.",
            run,
        )
    if run.status:
        fail(f"The {command.role} command failed with exit status {run.status}.", run)


def _check_reference(launcher: Launcher, task: Task, run: Run) -> None:
    check_finished(launcher, task.train, run)
    command = f"The {task.train.role} command"
    if not run.events["first"]:
        fail(
            f"{command} ended without stepping a torch optimizer; check that it trains, and that "
            "Python gets its environment (no -I, -E or -S, and PYTHONPATH kept).",
            run,
            NoSave,
        )
    if run.rows:
        return
    saves = [save["update"] for save in run.events["save"]]
    last = run.events["early row"][-1]["update"] if run.events["early row"] else 0
    if not saves:
        fail(
            f"{command} made {last} updates and wrote no checkpoint under {{dir}}; send its "
            "output there, or pass --cwd {dir} if it writes to a fixed relative path.",
            run,
            NoSave,
        )
    if max(saves) < task.after:
        fail(
            f"{command} wrote no checkpoint after update {task.after}: its last follows update "
            f"{max(saves)}; lower --after, or let it save during training.",
            run,
            NoSave,
        )
    fail(
        f"{command} made no update after its checkpoint at update {max(saves)}, so there is "
        "nothing to compare; let it save earlier or train for longer.",
        run,
        NoSave,
    )


def _check_resume(launcher: Launcher, task: Task, reference: Run, run: Run) -> None:
    check_finished(launcher, task.resume, run)
    saved = ", ".join(reference.anchor["files"][:4])
    if not run.anchor:
        fail(f"The resume command made no update after it was given {saved}.", run)
    if not run.anchor["files"]:
        fail(
            f"The resume command trained without reading a checkpoint from {{dir}}, which held "
            f"{saved}; point it there, or choose a later save with --after.",
            run,
        )
    if not _read_audited_save(reference, run):
        fail(
            f"The resume command read {', '.join(run.anchor['files'][:4])}, not {saved}, which was "
            f"saved after update {reference.anchor['update']}; choose its save with --after.",
            run,
        )
    if not run.rows:
        fail("The resume command completed no update, so nothing was compared.", run)
