"""The audit from end to end."""

import os
import shutil
import signal as signals
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmem.audit.outcome import NOISE
from trainmem.audit.result import Audit
from trainmem.audit.running.commands import DIR, Command
from trainmem.errors import InputError, check_choice, check_count
from trainmem.script.events import FirstUpdate
from trainmem.state.carriers import CARRIERS, WIRING

if os.name == "posix":  # the rest needs what only POSIX has, and `_check` says so
    from trainmem.audit import thorough as further
    from trainmem.audit.running.alignment import Aligned, Task, align
    from trainmem.audit.running.launcher import Launcher
    from trainmem.audit.verdict import judge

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
    allow: str | Iterable[str] = (),
    signal: str | int | None = None,
    repair: bool = True,
    impact: bool = False,
    scratch: str | Path | None = None,
    fork: bool = True,
) -> Audit:
    """Does a script's resume restore all of its state, and if not, what is lost? Runs its code.

    Args:
        train: The command that trains and saves under `{dir}`, as a string or a list of words.
        resume: The command that continues from the checkpoint under `{dir}`, or from
            `{checkpoint}`, which stands for the audited save's path.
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
        allow: Carriers, and "noise", whose loss still lets the result count as `passed`.
        signal: Send this signal, such as "TERM", after update `after`, and audit the save that
            the script then makes.
        repair: False stops after two runs, and lists the suspects without proof.
        impact: Also measure what each confirmed culprit does to the training loss.
        scratch: Make the scratch folder in here. On several machines, all must see it.
        fork: False starts every resume as a new process, and imports its libraries anew.

    Returns:
        The result, which prints as a report. `restored` is "yes", "no" or "unknown", `culprits`
        lists what was lost, and `passed` is what a test should check.

    Example:
        >>> import trainmem as tm
        >>> train = "python train.py --out {dir}"
        >>> tm.audit_resume(train, f"{train} --resume", steps=3).restored
        'yes'
    """
    _check(after, steps, seed, timeout, str(cwd))
    allowed, number = _allowed(allow), _signal_number(signal)
    if impact and not repair:
        raise InputError("--impact prices confirmed causes, so it cannot go with --no-repair.")
    resuming = Command.parse("resume", resume)
    if train is None and start_from is None:
        raise InputError("Give the training command with --train, or a checkpoint with --from.")
    training = resuming if start_from or train is None else Command.parse("train", train)
    if training.takes_checkpoint and not start_from:
        raise InputError("{checkpoint} belongs in the resume command; training writes to {dir}.")
    if scratch is not None and not Path(scratch).is_dir():
        raise InputError(f"The folder {scratch} does not exist; name one that does for scratch.")
    common = {"seed": seed, "deterministic": deterministic, "impact": impact}
    with tempfile.TemporaryDirectory(prefix="trainmem-", dir=scratch) as name:
        folder = Path(name).resolve()
        start = _starting_folder(Path(start_from), folder, resuming) if start_from else None
        first = (
            training.given(_given(Path(start_from), start)) if start_from and start else training
        )
        task = Task(first, resuming, start, after, steps, number)
        launcher = Launcher(folder, str(cwd), timeout, common, announce, resuming if fork else None)
        with closing(launcher):
            result = _audit(launcher, task, repair, thorough)
    settings: dict[str, Any] = {"train": str(training), "resume": str(resuming), "from": start_from}
    settings |= {"cwd": str(cwd), "steps": steps, **common, "thorough": thorough}
    return replace(result, settings=settings | {"signal": signal, "repair": repair}, allow=allowed)


def _audit(launcher: "Launcher", task: "Task", repair: bool, thorough: bool) -> Audit:
    aligned, resumed = align(launcher, task)
    offset = _updates_before(aligned)
    result = judge(aligned, resumed, offset, repair)
    if thorough and result.restored == "yes":
        result = further.saving(aligned, result, offset)
    if thorough and result.restored == "yes" and result.when != "save":
        result = further.second_resume(aligned, result)
    left = launcher.litter()
    more = f" and {len(left) - 3} more" * (len(left) > 3)
    litter = [f"The runs left {', '.join(left[:3])}{more} outside scratch."] if left else []
    return replace(result, runs=launcher.started, notes=[*launcher.notes, *result.notes, *litter])


def assert_resumes_exactly(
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
    allow: str | Iterable[str] = (),
    signal: str | int | None = None,
    repair: bool = True,
    impact: bool = False,
    scratch: str | Path | None = None,
    fork: bool = True,
) -> Audit:
    """For a test suite: `audit_resume`, failing with its report unless the result has `passed`.

    That takes an exact resume, or one that lacks only what `allow=` names.

    Args:
        train: The command that trains and saves under `{dir}`.
        resume: The command that continues from the checkpoint under `{dir}`.
        allow: Carriers, and "noise", whose loss does not fail the test.
        after, steps, start_from, signal: Which save to audit, as in `audit_resume`.
        seed, deterministic, thorough, repair, impact: What to test, as there.
        cwd, timeout, announce, scratch, fork: How to run the commands, as there.

    Returns:
        The audit's result.

    Raises:
        AssertionError: If the resume does not pass. Its text is the report.

    Example:
        >>> import trainmem as tm
        >>> train = "python train.py --out {dir}"
        >>> tm.assert_resumes_exactly(train, f"{train} --resume", allow="noise", steps=3).passed
        True
    """
    result = audit_resume(**locals())
    __tracebackhide__ = True
    if not result.passed:
        raise AssertionError(str(result))
    return result


def _allowed(allow: str | Iterable[str]) -> tuple[str, ...]:
    words = ",".join([allow] if isinstance(allow, str) else map(str, allow))
    names = tuple(dict.fromkeys(words.lower().replace(",", " ").split()))
    for name in names:
        check_choice("loss to allow", name, (NOISE, *CARRIERS, WIRING))
    return names


def _signal_number(signal: str | int | None) -> int | None:
    if signal is None:
        return None
    known = {each.name.removeprefix("SIG"): each.value for each in signals.Signals}
    known = {name: number for name, number in known.items() if name not in ("KILL", "STOP")}
    name = str(signal).strip().upper().removeprefix("SIG")
    if name.isdigit() and int(name) in known.values():
        return int(name)
    check_choice("signal", name, known)
    return known[name]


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


def _starting_folder(path: Path, scratch: Path, resume: Command) -> Path:
    start = scratch / "start"
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}; name a file or a folder.")
    if path.is_file():
        start.mkdir()
        shutil.copy2(path, start)
    elif scratch.is_relative_to(path.resolve()):
        raise InputError(f"{path} holds the scratch folder itself; name the checkpoint's folder.")
    elif resume.takes_checkpoint or (path / "trainer_state.json").exists():
        _copy_folder(path.resolve(), start / path.resolve().name)  # Trainer finds one by its name
    else:
        _copy_folder(path.resolve(), start)
    return start


def _given(path: Path, start: Path) -> str:
    """The name under which {dir} holds the checkpoint of --from."""
    return next((n for n in (path.name, path.resolve().name) if (start / n).exists()), ".")


def _copy_folder(source: Path, target: Path) -> None:
    """A link within the folder stays a link. One that leaves it is copied, so no write gets out."""
    target.mkdir(parents=True)
    for entry in source.iterdir():
        _copy_entry(entry, target / entry.name, source, target)


def _copy_entry(entry: Path, copy: Path, source: Path, target: Path) -> None:
    real = entry.resolve()
    if entry.is_symlink() and real.is_relative_to(source):
        copy.symlink_to(os.path.relpath(target / real.relative_to(source), copy.parent))
    elif entry.is_dir() and not source.is_relative_to(real):
        copy.mkdir()
        for inner in entry.iterdir():
            _copy_entry(inner, copy / inner.name, source, target)
    elif entry.is_file():
        shutil.copy2(entry, copy)


def _updates_before(aligned: "Aligned") -> int:
    """The updates before the checkpoint of --from, which only an optimizer's own count tells."""
    if aligned.task.start is None:
        return 0
    count = aligned.reference.all(FirstUpdate)[0].optimizer_count
    counted = (
        f"The optimizer's own count puts the starting checkpoint at update {count - 1}."
        if count and count > 1
        else "Updates are counted from the starting checkpoint: its optimizer keeps no count."
    )
    aligned.launcher.notes[counted] = None
    return count - 1 if count else 0
