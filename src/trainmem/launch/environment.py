"""The arguments, environment and working folder with which a watched command starts."""

import os
from pathlib import Path
from typing import NamedTuple

from trainmem.launch import protocol
from trainmem.launch.commands import DIR, Command
from trainmem.launch.plans import Options


class Invocation(NamedTuple):
    words: list[str]
    environment: dict[str, str]
    cwd: Path


def seed_for(options: Options, *, resuming: bool) -> int | None:
    """A real resume is a new process. With one seed for both, what differs there would hide."""
    if options.seed is None or not resuming:
        return options.seed
    return (options.seed + 2**31) % 2**32


def invocation(command: Command, folder: Path, options: Options, seed: int | None) -> Invocation:
    """`folder` is what {dir} stands for."""
    moved = DIR in options.cwd
    words, settings = command.filled(folder, moved=moved)
    cwd = Path(options.cwd.replace(DIR, str(folder))).absolute()
    if moved:
        cwd.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, **settings}
    paths = [str(protocol.BOOT), environment.get("PYTHONPATH"), str(Path.cwd()) if moved else None]
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        protocol.START_VARIABLE: "trainmem.launch.process.attach:attach",
        "PYTHONUNBUFFERED": "1",
        "WANDB_MODE": "disabled",
    }
    if seed is not None:
        environment.setdefault("PYTHONHASHSEED", str(seed))
    if options.deterministic:
        environment.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return Invocation(words, environment, cwd)
