"""Cheap copies of the folder that a script saves to. This imports no torch."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from trainmem.state.checkpoints.formats import format_of

_WORTH_A_LINK = 2**24  # bytes
_GUARDED = ("zip", "safetensors")


def copy_folder(source: Path, target: Path) -> None:
    """A large checkpoint file is linked. The guard parts the two before a script writes to one."""

    def copy(file: str, copied: str) -> None:
        # Files of other formats may be written by native code, which the guard does not see.
        if Path(file).stat().st_size > _WORTH_A_LINK and format_of(Path(file)) in _GUARDED:
            with suppress(OSError):
                return os.link(file, copied)
        shutil.copy2(file, copied)
        return None

    shutil.copytree(source, target, symlinks=True, copy_function=copy)


def kind_of(name: str) -> str:
    """What the files of successive saves have in common, such as "step-.pt"."""
    return "".join(character for character in name if not character.isdigit())
