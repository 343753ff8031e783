"""Say why a run failed, with the end of its output."""

import errno
import os
from typing import NoReturn

from trainmem.errors import InputError
from trainmem.launch.commands import Command
from trainmem.launch.events import Broken, Started, Watching
from trainmem.launch.launcher import DENIED_A_WRITE, Launcher
from trainmem.launch.runs import Run


def fail(message: str, run: Run, kind: type[InputError] = InputError) -> NoReturn:
    raise kind(run.with_output(message))


def unbroken(command: Command, run: Run) -> None:
    if not (broken := run.first(Broken)):
        return
    if any(os.strerror(number) in broken.traceback for number in (errno.ENOSPC, errno.EDQUOT)):
        raise InputError("The scratch disk is full; name a folder with more room with --scratch.")
    raise InputError(
        f"The watcher failed inside the {command.role} command. This is a bug in trainmem, "
        f"not in the script:\n{broken.traceback}"
    )


def finished(launcher: Launcher, command: Command, run: Run) -> None:
    unbroken(command, run)
    rank = run.failed_rank
    if run.hung:
        behind = "" if rank is None else f" Rank {rank} had got least far."
        fail(
            f"The {command.role} command made no update for {launcher.options.timeout:g} s and was "
            f"stopped; raise --timeout if it is only slow.{behind}",
            run,
        )
    if run.status:
        first = "" if rank is None else f" Rank {rank} was the first to end."
        why = f" {DENIED_A_WRITE}" if run.was_denied_a_write else ""
        fail(f"The {command.role} command failed with exit status {run.status}.{first}{why}", run)


def why_no_step(run: Run) -> str:
    if run.first(Started):
        return (
            "It did run backward passes, so it updates its weights in another way, as Keras or a "
            "hand-written rule does. Updates are counted by torch.optim.Optimizer.step, so "
            "the update has to be in a subclass of that."
        )
    if run.first(Watching):
        return "It imported torch, but ran no backward pass either; check that it trains."
    return (
        "It was not seen to import torch; check that Python gets its environment (no -I, -E or "
        "-S, and PYTHONPATH kept)."
    )
