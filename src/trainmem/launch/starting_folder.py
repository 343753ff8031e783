"""The copy of an existing checkpoint that {dir} starts with, for --from."""

import os
import shutil
from pathlib import Path

from trainmem.errors import InputError
from trainmem.launch.commands import Command
from trainmem.observe.frameworks import TRAINER_STATE


def copy_start(path: Path, scratch: Path, resume: Command) -> tuple[Path, str]:
    """Returns the folder, and the checkpoint's name within it."""
    start = scratch / "start"
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}; name a file or a folder.")
    if path.is_file():
        start.mkdir()
        shutil.copy2(path, start)
        return start, path.name
    source = path.resolve()
    if scratch.is_relative_to(source):
        raise InputError(f"{path} holds the scratch folder itself; name the checkpoint's folder.")
    name = source.name if resume.takes_checkpoint or (path / TRAINER_STATE).exists() else "."
    (start / name).mkdir(parents=True)
    for entry in source.iterdir():
        _copy(entry, start / name / entry.name, source, start / name)
    return start, name


def _copy(entry: Path, copy: Path, source: Path, target: Path) -> None:
    """A link within the folder stays a link. One that leaves it is copied, so no write gets out."""
    real = entry.resolve()
    if entry.is_symlink() and real.is_relative_to(source):
        copy.symlink_to(os.path.relpath(target / real.relative_to(source), copy.parent))
    elif entry.is_dir() and not source.is_relative_to(real):
        copy.mkdir()
        for inner in entry.iterdir():
            _copy(inner, copy / inner.name, source, target)
    elif entry.is_file():
        shutil.copy2(entry, copy)
