"""Say why a run that did not fail is still of no use to the audit."""

from pathlib import Path

from trainmem.errors import InputError
from trainmem.launch.commands import Command
from trainmem.launch.events import FirstUpdate, Saved, Synced
from trainmem.launch.failures import fail, finished, why_no_step
from trainmem.launch.launcher import Launcher
from trainmem.launch.runs import Run
from trainmem.report.text import first_few
from trainmem.state.checkpoints.formats import KNOWN


class NoSave(InputError):
    """Training wrote no checkpoint that an update follows."""


class SavesLast(NoSave):
    """Its checkpoint follows its last update."""

    def __init__(self, message: str, update: int) -> None:
        super().__init__(message)
        self.update = update


def _why_no_save(folder: Path) -> str:
    written = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    advice = (
        "send its output there, or pass --cwd {dir} if it writes to a fixed relative path, or "
        "--signal if it saves only on one."
    )
    if not written:
        return f"wrote no checkpoint under {{dir}}; {advice}"
    return (
        f"wrote no checkpoint under {{dir}} in a format that the audit knows: it found only "
        f"{first_few(written, 4)}. It knows {', '.join(KNOWN)}. If it saves elsewhere, {advice}"
    )


def check_reference(
    launcher: Launcher, train: Command, after: int, run: Run, files: list[str]
) -> None:
    command = f"The {train.role} command"
    if not run.first(FirstUpdate):
        fail(f"{command} ended without stepping a torch optimizer. {why_no_step(run)}", run, NoSave)
    if not run.on_all_ranks(FirstUpdate):
        fail(
            f"{command} has {run.world_size} ranks, but only {len(run.by_rank(FirstUpdate))} were "
            "seen to train; every rank must train, and every machine must see the --scratch "
            "folder.",
            run,
        )
    if run.updates and not files:
        fail(
            f"{command} did not save at the same update twice; make it save after a fixed number "
            "of updates, not by the clock.",
            run,
        )
    if run.updates:
        return
    saves = [save.update for save in run.all(Saved)]
    saves += [sync.point.update for sync in run.all(Synced)]
    if not saves:
        updates = run.early[-1].step if run.early else 0
        fail(f"{command} made {updates} updates and {_why_no_save(launcher.dir)}", run, NoSave)
    if max(saves) < after:
        fail(
            f"{command} wrote no checkpoint after update {after}: its last follows update "
            f"{max(saves)}; lower --after, or let it save during training.",
            run,
            NoSave,
        )
    raise SavesLast(
        f"{command} made no update after its checkpoint at update {max(saves)}, so there is "
        "nothing to compare; let it save earlier or train for longer.",
        max(saves),
    )


def read_audited_save(reference: Run, files: list[str], resumed: Run) -> bool:
    read = set(resumed.files)
    known = {name for save in reference.all(Saved) for name in save.files}
    # A name that training never wrote is a copy or a link that a wrapper made.
    return bool(read & set(files) or (read and not read & known))


def check_resume(
    launcher: Launcher, command: Command, reference: Run, files: list[str], run: Run
) -> None:
    finished(launcher, command, run)
    saved = first_few(files, 4)
    if not run.on_all_ranks(Synced):
        fail(f"The resume command made no update after it was given {saved}.", run)
    if not run.files:
        fail(
            f"The resume command trained without reading a checkpoint from {{dir}}, which held "
            f"{saved}; point it there, or choose a later save with --after.",
            run,
        )
    if not read_audited_save(reference, files, run):
        fail(
            f"The resume command read {first_few(run.files, 4)}, not {saved}, which was "
            f"saved after update {reference.sync.point.update}; choose its save with --after.",
            run,
        )
    if not run.updates:
        fail("The resume command completed no update, so nothing was compared.", run)
