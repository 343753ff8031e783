"""A user's command, split into words and leading NAME=value settings. No shell is involved."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainmem import privacy
from trainmem.errors import InputError

Role = Literal["train", "resume"]
DIR = "{dir}"
CHECKPOINT = "{checkpoint}"
_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELL_WORDS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1", "2>"}


@dataclass(frozen=True)
class Command:
    role: Role
    words: tuple[str, ...]

    @classmethod
    def parse(cls, role: Role, command: str | Sequence[str | os.PathLike[str]]) -> "Command":
        try:
            words = (
                shlex.split(command)
                if isinstance(command, str)
                else [os.fspath(w) for w in command]
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"The {role} command cannot be split into words: {error}.") from None
        if all(map(_SETTING.fullmatch, words)):
            raise InputError(f"The {role} command is empty; give one like 'python train.py'.")
        if shell := _SHELL_WORDS.intersection(words):
            raise InputError(
                f"The {role} command holds {min(shell)!r}, but it runs without a shell; "
                "put it in a script, or in bash -c '...'."
            )
        privacy.masked_command(words)  # so that its secrets are known in any output
        return cls(role, tuple(words))

    def __str__(self) -> str:
        """For people to read. Its secrets are masked."""
        return " ".join(map(_quoted, privacy.masked_command(self.words)))

    @property
    def mentions_dir(self) -> bool:
        return any(DIR in word or CHECKPOINT in word for word in self.words)

    @property
    def takes_checkpoint(self) -> bool:
        return any(CHECKPOINT in word for word in self.words)

    def with_checkpoint(self, checkpoint: str) -> "Command":
        """With this path, relative to {dir}, in place of {checkpoint}."""
        path = str(Path(DIR, checkpoint))
        return Command(self.role, tuple(word.replace(CHECKPOINT, path) for word in self.words))

    def filled(self, folder: Path, *, moved: bool) -> tuple[list[str], dict[str, str]]:
        """Arguments and settings. If the run is `moved` into scratch, scripts are still found."""
        words = [word.replace(DIR, str(folder)) for word in self.words]
        settings = {}
        while setting := _SETTING.fullmatch(words[0]):
            settings[setting[1]] = setting[2]
            del words[0]
        for index, word in enumerate(words):
            program = word.endswith((".py", ".sh")) or (index == 0 and "/" in word)
            if moved and program and Path(word).is_file():
                words[index] = str(Path(word).absolute())
        return words, settings


def _quoted(word: str) -> str:
    """As a shell would need it, but for the braces of our own placeholders."""
    plain = word.replace(DIR, "d").replace(CHECKPOINT, "c").replace(privacy.MASK, "m")
    return word if shlex.quote(plain) == plain else shlex.quote(word)
