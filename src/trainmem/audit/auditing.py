"""The audit from end to end."""

import os
import signal as signals
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from trainmem import privacy
from trainmem.audit import ENTRY_POINT
from trainmem.audit.outcome import AuditEvidence, Crash
from trainmem.audit.result import AuditResult
from trainmem.errors import InputError, check_choice, check_count
from trainmem.keeping.choice import parse_kept
from trainmem.launch.budget import LEAST, OutOfRuns
from trainmem.launch.commands import DIR, Command
from trainmem.launch.debug import keep_result, log, logging_to
from trainmem.launch.plans import Options
from trainmem.launch.starting_folder import copy_start
from trainmem.report.text import first_few
from trainmem.state.allowing import likely_typos, parse_allowed
from trainmem.state.decision import Evidence

if os.name == "posix":  # the rest needs what only POSIX has, and `_check` says so
    from trainmem.audit import thorough as further
    from trainmem.audit.alignment import Task
    from trainmem.audit.crash import caution_on_only_copy, try_kills
    from trainmem.audit.one_save import audit_save
    from trainmem.launch.launcher import Launcher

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
    debug: str | Path | None = None,
    resize: bool = False,
    crash: bool = False,
    budget: int | None = None,
    keep: str | Iterable[str] = (),
) -> AuditResult:
    """Does a script's resume restore all of its state, and if not, what is lost? Runs its code.

    Updates count from 1 at the start of training, or with `start_from` from the optimizer's own
    step count. Those that a scaler skipped count, and optimizers that step in turn make one. With
    `seed`, resumes get another seed than training, as a new process would, so that it hides no
    fault. With `signal`, the script must draw the same random numbers in every run. `thorough`
    undoes what the saving lines did to the state, apart from an evaluation's draws.

    A plain variable takes the carrier that it first changes, and an average is known by following
    the weights; names are never evidence. A culprit's `stage` is None if its value cannot be
    matched in the checkpoint, as in a plain pickle, which is never run. Its `effect` is "unclear"
    on under 10 updates, and "repeats data" on other batches.

    In `damage`, `weights` is an L2 distance, and `in_updates` is that over the median of the
    reference's second to fifth updates after the save. `predictions` is the distance on the first
    batch after the save: total variation under a cross-entropy, and otherwise root mean square.

    Args:
        train: The command that trains and saves under `{dir}`, as a string or a list of words.
        resume: The command that continues from the checkpoint under `{dir}`, or from
            `{checkpoint}`, which stands for the audited save's path.
        after: Audit the first save that follows this many updates.
        steps: Compare this many updates. By default the runs go to their end.
        start_from: A checkpoint, or a folder, that `{dir}` starts with. The resume command then
            does the training too, and `train` may be None.
        cwd: The commands' working folder. `"{dir}"` serves a script with a fixed output path.
        seed: Seed the global generators before the script starts. It also sets `PYTHONHASHSEED`,
            and answers `torch.seed()` and `default_rng()` with fixed seeds.
        deterministic: Turn on PyTorch's deterministic kernels.
        thorough: Also test whether saving changes the run, and a second resume.
        timeout: Seconds without an update, after which a command counts as hung.
        announce: Called with a line of text as each run starts, and with each finding.
        allow: Carriers, paths and "noise", whose loss still lets the result count as `passed`.
        signal: Send this signal, such as "TERM", after update `after`, and audit the save that
            the script then makes.
        repair: False stops after two runs, and lists the suspects without proof.
        impact: Also measure what each confirmed culprit does to the training loss.
        scratch: Make the scratch folder in here. On several machines, all must see it.
        fork: False starts every run as a new process, and imports its libraries anew.
        debug: A new folder, for each run's output and events and a log of every decision.
        resize: The resume has other ranks, micro-batches or workers on purpose.
        crash: Also resume from the folder as a kill would leave it, at each moment of a save.
        budget: Start at most this many runs, and then report what is known. By default 40, and
            more with `impact`, `thorough` or `crash`.
        keep: Run both commands as `watch(keep=)` would, to prove that this is enough.

    Returns:
        The result, which prints as a report. `restored` is "yes", "no" or "unknown", `culprits`
        lists what was lost, and `passed` is what a test should check.

    Example:
        >>> import trainmem as tm
        >>> train = "python train.py --out {dir}"
        >>> tm.audit_resume(train, f"{train} --resume", steps=3).restored
        'yes'
    """
    debug_folder = None if debug is None else Path(debug).absolute()
    options = Options(
        cwd=str(cwd),
        timeout=timeout,
        seed=seed,
        deterministic=deterministic,
        repair=repair,
        thorough=thorough,
        impact=impact,
        resize=resize,
        crash=crash,
        debug=str(debug_folder) if debug_folder else None,
        budget=budget,
        keep=list(parse_kept(keep)),
    )
    _check(after, steps, options, scratch)
    allowed = parse_allowed(allow)
    signal_number = _signal_number(signal)
    training, resuming = _commands(train, resume, start_from)
    settings = {
        "train": str(training),
        "resume": str(resuming),
        "from": start_from,
        "cwd": options.cwd,
        "steps": steps,
        "seed": seed,
        "deterministic": deterministic,
        "impact": impact,
        "thorough": thorough,
        "signal": signal,
        "repair": repair,
        "budget": budget,
        "keep": ",".join(options.keep) or None,
    }
    with (
        logging_to(debug_folder),
        tempfile.TemporaryDirectory(prefix="trainmem-", dir=scratch) as name,
    ):
        log.debug("Settings: %s", settings | {"after": after, "allow": allowed, "fork": fork})
        folder = Path(name).resolve()
        task = Task(training, resuming, None, after, steps, signal_number)
        if start_from:
            start, checkpoint = copy_start(Path(start_from), folder, resuming)
            task = replace(task, train=training.with_checkpoint(checkpoint), start=start)
        warm = resuming if fork else None
        with closing(Launcher(ENTRY_POINT, folder, options, announce, warm)) as launcher:
            result = replace(_audit(launcher, task), settings=settings, allow=allowed)
    if start_from and result.restored == "yes":
        result = result.with_note(
            "With --from, both runs began with a load, so a fault that every load repeats, such as "
            "a parameter left frozen, cannot show. Audit a short run with --train too."
        )
    for hint in likely_typos(allowed, [culprit.path for culprit in result.culprits]):
        result = result.with_note(hint)
    result = privacy.masked_data(result)
    if debug_folder:
        keep_result(str(result), result.to_dict(), debug_folder)
    return result


def _audit(launcher: "Launcher", task: "Task") -> AuditResult:
    try:
        result, aligned, offset = audit_save(launcher, task)
    except OutOfRuns:
        doubt: AuditEvidence = Evidence("unknown", launcher.why_no_run("a resume was judged"))
        result, aligned, offset = AuditResult(None, 0, [], 0, evidence=[doubt]), None, 0
    if launcher.options.crash:
        crash = Crash("unknown", [], "It takes two saves in a row that a run trains on from.")
        result = replace(result, crash=try_kills(aligned) if aligned else crash)
    elif aligned:
        result = replace(result, notes=[*result.notes, *caution_on_only_copy(aligned)])
    if result.resize and (launcher.options.thorough or launcher.options.impact):
        result = result.with_note("--thorough and --impact need one layout, so they were left out.")
    elif launcher.options.thorough and aligned and result.restored != "no":
        try:
            if result.restored == "yes":
                result = further.saving(aligned, result, offset)
            if result.when != "save":
                result = further.second_resume(aligned, result)
        except OutOfRuns:
            reason = launcher.why_no_run("--thorough was done")
            result = result.with_evidence([Evidence("unknown", reason)])
    notes = [*launcher.notes, *result.notes]
    if litter := launcher.litter():
        notes.append(f"The runs left {first_few(litter, 3)} outside scratch.")
    notes = list(dict.fromkeys(notes))
    return replace(result, runs=launcher.started, budget_ended=launcher.budget_ended, notes=notes)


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
    debug: str | Path | None = None,
    resize: bool = False,
    crash: bool = False,
    budget: int | None = None,
    keep: str | Iterable[str] = (),
) -> AuditResult:
    """For a test suite: `audit_resume`, failing with its report unless the result has `passed`.

    That takes a resume that restores everything, or lacks only what `allow=` names.

    Args:
        train: The command that trains and saves under `{dir}`.
        resume: The command that continues from the checkpoint under `{dir}`.
        allow: Carriers, paths and "noise", whose loss does not fail the test.
        after, steps, start_from, signal: Which save to audit, as in `audit_resume`.
        seed, deterministic, thorough, repair, impact, resize, crash, keep: What to test, as there.
        cwd, timeout, announce, scratch, fork, debug, budget: How to run the commands, as there.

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


def _signal_number(signal: str | int | None) -> int | None:
    if signal is None:
        return None
    known = {member.name.removeprefix("SIG"): member.value for member in signals.Signals}
    known = {name: number for name, number in known.items() if name not in ("KILL", "STOP")}
    name = str(signal).strip().upper().removeprefix("SIG")
    if name.isdigit() and int(name) in known.values():
        return int(name)
    check_choice("signal", name, known)
    return known[name]


def _check(after: int, steps: int | None, options: Options, scratch: str | Path | None) -> None:
    if os.name != "posix":
        raise InputError("The audit needs Linux or macOS; on Windows, run it under WSL.")
    check_count("after", after)
    if steps is not None:
        check_count("steps", steps)
    if options.budget is not None:
        check_count("budget", options.budget, LEAST)
    if options.seed is not None and not 0 <= options.seed < 2**32:
        raise InputError(f"seed must be between 0 and 2**32 - 1, not {options.seed}.")
    if not options.timeout > 0:
        raise InputError(f"timeout must be a positive number of seconds, not {options.timeout}.")
    if DIR not in options.cwd and not Path(options.cwd).is_dir():
        raise InputError(
            f"The working folder {options.cwd} does not exist; name one that does, or {DIR}."
        )
    if options.impact and not options.repair:
        raise InputError("--impact prices confirmed causes, so it cannot go with --no-repair.")
    if options.keep and options.resize:
        raise InputError(
            "--keep puts nothing back on another layout, so it cannot go with --resize."
        )
    if scratch is not None and not Path(scratch).is_dir():
        raise InputError(f"The folder {scratch} does not exist; name one that does for scratch.")


def _commands(
    train: Words | None, resume: Words, start_from: str | Path | None
) -> tuple[Command, Command]:
    resuming = Command.parse("resume", resume)
    if start_from:
        return resuming, resuming
    if train is None:
        raise InputError("Give the training command with --train, or a checkpoint with --from.")
    training = Command.parse("train", train)
    if training.takes_checkpoint:
        raise InputError("{checkpoint} belongs in the resume command; training writes to {dir}.")
    return training, resuming
