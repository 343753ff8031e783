"""The audit from end to end."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmem.audit.alignment import Aligned, NoSave, Task, align, check_finished
from trainmem.audit.commands import DIR, Command
from trainmem.audit.proof import Proof, culprit, unconfirmed
from trainmem.audit.result import Audit, Damage
from trainmem.audit.runs import Parting, Run, fields_that_differ, join, parting, rows_part
from trainmem.audit.suspects import gather
from trainmem.errors import InputError, check_count

Words = str | Sequence[str | os.PathLike[str]]


def audit_resume(
    train: Words | None,
    resume: Words,
    *,
    after: int = 1,
    steps: int | None = None,
    start_from: str | Path | None = None,
    cwd: str | Path = ".",
    seed: int | None = None,
    deterministic: bool = False,
    thorough: bool = False,
    timeout: float = 600,
    announce: Callable[[str], None] = lambda text: None,
) -> Audit:
    """Does a script resume exactly from its own checkpoint, and if not, why? Runs its code.

    Args:
        train: The command that trains and saves under `{dir}`, as a string or a list of words.
        resume: The command that continues from the checkpoint under `{dir}`.
        after: Audit the first save that follows this many updates.
        steps: Compare this many updates. By default the runs go to their end.
        start_from: A checkpoint, or a folder, that `{dir}` starts with. The resume command then
            does the training too, and `train` may be None.
        cwd: The commands' working folder. `"{dir}"` serves a script with a fixed output path.
        seed: Seed the global generators before the script starts.
        deterministic: Turn on PyTorch's deterministic kernels.
        thorough: Also test whether saving changes the run, and a second resume.
        timeout: Seconds without an update, after which a command counts as hung.
        announce: Called with a line of text as each run starts.
    """
    _check(after, steps, seed, timeout, str(cwd))
    from trainmem.audit.launcher import Launcher  # imports what only POSIX has

    resuming = Command.parse("resume", resume)
    if train is None and start_from is None:
        raise InputError("Give the training command with --train, or a checkpoint with --from.")
    training = resuming if start_from or train is None else Command.parse("train", train)
    with tempfile.TemporaryDirectory(prefix="trainmem-") as name:
        scratch = Path(name).resolve()
        start = _starting_folder(Path(start_from), scratch) if start_from else None
        common = {"seed": seed, "deterministic": deterministic}
        launcher = Launcher(scratch, str(cwd), timeout, common, announce)
        aligned, resumed = align(launcher, Task(training, resuming, start, after, steps))
        offset = _updates_before(aligned)
        result = _judge(aligned, resumed, offset)
        if thorough and result.verdict == "exact":
            result = _saving(aligned, result, offset)
        if thorough and result.verdict == "exact":
            result = _second_resume(aligned, result)
        settings: dict[str, Any] = {
            "train": str(training),
            "resume": str(resuming),
            "from": start_from,
        }
        settings |= {"cwd": str(cwd), "steps": steps, **common, "thorough": thorough}
        notes = [*launcher.notes, *result.notes, *launcher.litter()]
        return replace(result, runs=launcher.started, notes=notes, settings=settings)


def assert_resumes_exactly(train: Words | None, resume: Words, **options: Any) -> Audit:
    """For a test suite: `audit_resume`, failing with its report unless the verdict is exact."""
    __tracebackhide__ = True
    result = audit_resume(train, resume, **options)
    if result.verdict != "exact":
        raise AssertionError(str(result))
    return result


def _check(after: int, steps: int | None, seed: int | None, timeout: float, cwd: str) -> None:
    if os.name != "posix":
        raise InputError("The audit needs Linux or macOS; on Windows, run it under WSL.")
    check_count("after", after)
    if steps is not None:
        check_count("steps", steps)
    if seed is not None and not 0 <= seed < 2**32:
        raise InputError(f"seed must be between 0 and 2**32 - 1, not {seed}.")
    if not timeout > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout}.")
    if DIR not in cwd and not Path(cwd).is_dir():
        raise InputError(f"The working folder {cwd} does not exist; name one that does, or {DIR}.")


def _starting_folder(path: Path, scratch: Path) -> Path:
    start = scratch / "start"
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}; name a file or a folder.")
    if path.is_file():
        start.mkdir()
        shutil.copy2(path, start)
    elif scratch.is_relative_to(path.resolve()):
        raise InputError(f"{path} holds the scratch folder itself; name the checkpoint's folder.")
    elif (path / "trainer_state.json").exists():  # one checkpoint, which Trainer finds by its name
        shutil.copytree(path, start / path.resolve().name)
    else:
        shutil.copytree(path, start)  # follows links, so that no write goes through one
    return start


def _updates_before(aligned: Aligned) -> int:
    """The updates before the checkpoint of --from, which only an optimizer's own count tells."""
    if aligned.task.start is None:
        return 0
    count = aligned.reference.first("first")["optimizer_count"]
    counted = (
        f"The optimizer's own count puts the starting checkpoint at update {count - 1}."
        if count and count > 1
        else "Updates are counted from the starting checkpoint: its optimizer keeps no count."
    )
    aligned.launcher.notes[counted] = None
    return count - 1 if count else 0


def _update_of(reference: Run, parts: Parting) -> int:
    rows = reference.rows
    return rows[parts.index]["update"] if parts.index < len(rows) else rows[-1]["update"] + 1


def _judge(aligned: Aligned, resumed: Run, offset: int) -> Audit:
    reference = aligned.reference
    if reference.anchor["within_update"]:
        reference = _from_the_saved_update(reference)
    parts = parting(reference, resumed)
    in_reference, in_resume = join(reference, resumed) if parts else (None, None)
    repeat = aligned.train(
        "training again",
        lambda run: _first_unrepeated(reference, run, finished=False) is not None,
        join=in_reference,
        keep_batches="batches" in fields_that_differ(reference, resumed),
    )
    check_finished(aligned.launcher, aligned.task.train, repeat)
    unrepeated = _first_unrepeated(reference, repeat, finished=True)
    suspects = gather(reference, resumed, repeat, repeatable=not unrepeated)
    saved = reference.anchor["update"] - reference.anchor["within_update"]
    result = Audit(
        verdict="exact",
        saved_after=offset + saved,
        files=resumed.anchor["files"],
        compared=len({row["update"] for row in reference.rows[: len(resumed.rows)]}),
        skipped=sum(row["skipped"] for row in reference.rows),
        notes=_doubts(reference),
    )
    if unrepeated:
        aligned_state = parts and not reference.anchor["within_update"]
        lost = unconfirmed(suspects, reference, resumed) if aligned_state else []
        update, what = unrepeated
        return replace(
            result,
            verdict="nondeterministic",
            first_step=offset + update,
            differs=what,
            culprits=lost,
        )
    if parts and reference.anchor["in_background"]:
        raise InputError(
            "The checkpoint is written by another thread, so the audit cannot tell which update "
            "it holds; save synchronously for the audit."
        )
    if reference.anchor["within_update"]:
        return _without_proof(result, reference, parts, offset)
    if parts:
        proof = Proof(aligned, suspects, resumed, repeat, in_resume)
        result = replace(
            result,
            verdict="diverged",
            first_step=offset + _update_of(reference, parts),
            differs=_with_later(parts, reference, resumed),
            culprits=proof.culprits(),
            trials=proof.trials,
            damage=_damage(reference, resumed, offset),
        )
    if parts is None:
        idle = (suspects.by_name[name] for name in suspects.typed)
        result = replace(
            result, without_effect=[culprit(d, d["carrier"], confirmed=False) for d in idle]
        )
    return result


def _from_the_saved_update(reference: Run) -> Run:
    """A save between a forward pass and its step holds the state from before that update."""
    *early, straddled = reference.events["early row"]
    rows = {"early row": early, "row": [straddled, *reference.rows]}
    return replace(reference, events=defaultdict(list, reference.events | rows))


def _without_proof(result: Audit, reference: Run, parts: Parting | None, offset: int) -> Audit:
    if parts is None:
        return result
    first_step = offset + _update_of(reference, parts)
    return _noted(
        replace(result, verdict="diverged", first_step=first_step, differs=parts.what),
        "The script saves between a forward pass and its optimizer step, so the two runs' states "
        "cannot be laid side by side. Save after the step, and audit again.",
    )


def _with_later(parts: Parting, reference: Run, resumed: Run) -> tuple[str, ...]:
    lengths = len(resumed.rows) - len(reference.rows)
    ending = ("longer",) if lengths > 0 else ("shorter",) if lengths < 0 else ()
    return tuple(dict.fromkeys(parts.what + ending))


def _first_unrepeated(
    reference: Run, repeat: Run, *, finished: bool
) -> tuple[int, tuple[str, ...]] | None:
    """The update at which a second training run differs, and in what."""
    started = repeat.first("start")
    if started and started["weights"] != reference.first("start")["weights"]:
        return 1, ("initial weights",)
    ours, theirs = (run.events["early row"] + run.rows for run in (reference, repeat))
    if parts := rows_part(ours, theirs, reference.averages):
        drawn = ours[parts.index]["rng"] != theirs[parts.index]["rng"]
        return ours[parts.index]["update"], parts.what + ("rng",) * drawn
    # A save by the clock falls elsewhere in the second run, and moves its bound with it.
    comparable = finished and repeat.anchor.get("update") == reference.anchor["update"]
    if comparable and len(ours) != len(theirs):
        return ours[min(len(ours), len(theirs)) - 1]["update"] + 1, ("length",)
    return None


def _doubts(reference: Run) -> list[str]:
    rows = reference.events["early row"][-1:] + reference.rows
    if len(rows) > 1 and all(row["weights"] == rows[0]["weights"] for row in rows):
        return ["The reference's weights never moved after the save, so agreement shows little."]
    return []


def _damage(reference: Run, resumed: Run, offset: int) -> Damage:
    measured = resumed.first("damage")
    curve = [
        {"update": offset + reference.rows[point.pop("row") - 1]["update"], **point}
        for point in measured.get("curve", ())
    ]
    return Damage(curve, measured.get("ordinary", {}), measured.get("metric", ""))


def _saving(aligned: Aligned, result: Audit, offset: int) -> Audit:
    """Train once more, undoing what the lines that save did to the live state."""
    reference = aligned.reference
    if not (block := reference.anchor["block"]):
        return _noted(result, "The lines that save were not found, so their effect is untested.")

    def undo(only: str | None) -> tuple[Parting | None, list[dict[str, Any]] | None]:
        run = aligned.train(
            "training with the save's effects undone",
            lambda run: rows_part(reference.rows, run.rows, reference.averages) is not None,
            save_block=[*block, reference.anchor["update"]],
            undo_only=only,
        )
        check_finished(aligned.launcher, aligned.task.train, run)
        return parting(reference, run), run.first("undone").get("differences")

    parts, undone = undo(None)
    if undone is None:
        return _noted(result, "The lines that save did not run again, so their effect is untested.")
    if not (parts and undone):
        return replace(result, checked=[*result.checked, "Saving does not change the run."])
    guilty = undone if len(undone) == 1 else [d for d in undone if undo(d["name"])[0]]
    return replace(
        result,
        verdict="diverged",
        when="save",
        first_step=offset + _update_of(reference, parts),
        differs=parts.what,
        damage=Damage(),
        culprits=[
            culprit(d, d["carrier"], confirmed=bool(guilty), when="save") for d in guilty or undone
        ],
    )


def _second_resume(aligned: Aligned, result: Audit) -> Audit:
    """The same audit, of a checkpoint that a resumed run wrote."""
    task = replace(aligned.task, train=aligned.task.resume, start=aligned.checkpoint, after=1)
    try:
        second = _judge(*align(aligned.launcher, task), result.saved_after)
    except NoSave:
        return _noted(
            result, "The resumed run does not save again, so no second resume was tested."
        )
    if second.verdict == "exact":
        checked = f"A second resume, after update {second.saved_after}, is exact too."
        return replace(result, checked=[*result.checked, checked])
    culprits = [replace(each, when="second resume") for each in second.culprits]
    return replace(second, when="second resume", culprits=culprits, checked=result.checked)


def _noted(result: Audit, note: str) -> Audit:
    return replace(result, notes=[*result.notes, note])
