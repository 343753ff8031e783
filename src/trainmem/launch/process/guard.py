"""Stops the script before it destroys a file of the user's."""

import builtins
import io
import json
import os
import shutil
from pathlib import Path
from typing import Any

from trainmem.launch.plans import Launch
from trainmem.launch.process.channel import HOST, Channel
from trainmem.launch.protocol import MADE, MADE_IN_TRAINING, made_outside
from trainmem.observe.patches import Patches
from trainmem.observe.tracking import files

_SYSTEM = (Path("/proc"), Path("/sys"))


class Guard:
    def __init__(self, launch: Launch, channel: Channel) -> None:
        self._channel = channel
        self._knows_dir = launch.knows_dir
        self._dir = Path(launch.dir)
        self._scratch = Path(launch.scratch)
        # What any run of this audit has made outside scratch is not the user's.
        self._made = self._scratch / MADE / f"{HOST}.jsonl"

    def install(self, patches: Patches) -> None:
        files.subscribe(patches, self._on_file)
        opener = io.open

        def open_guarded(file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
            opened: Any = opener(file, mode, *rest, **named)
            path = files.target_of(file) if "a" in mode else None
            if path and self._is_users(path) and path.is_file():
                # Appending is allowed, and a file's `truncate` raises no audit event.
                opened.truncate = lambda size=None: self._protect(path, "truncate")
            return opened

        # As a staticmethod it is not bound when a class keeps it, like the built-in.
        builtins.open = io.open = staticmethod(open_guarded)

    def training_begins(self) -> None:
        """List what is made from now on apart."""
        self._made = self._made.with_name(f"{HOST}{MADE_IN_TRAINING}")

    def check_destination(self, file: Any) -> None:
        """Without {dir} anywhere, a save would only litter the user's folder."""
        if not self._knows_dir and (path := files.target_of(file)) and not path.exists():
            self._channel.refuse(
                f"The script saves to {path}, where the audit cannot give each run its own copy; "
                "send its output to {dir}, or pass --cwd {dir}."
            )

    def _on_file(self, operation: files.Operation, path: Path) -> None:
        if operation in ("write", "truncate") and path.is_relative_to(self._dir):
            _part_from_its_links(path)
        if operation == "write":
            if not os.path.lexists(path) and self._is_users(path):
                with self._made.open("a") as file:
                    file.write(json.dumps(str(path)) + "\n")
        elif operation == "append to":
            if path.is_file() and self._is_users(path):
                self._channel.note(f"Each run appended to {path}, which is outside scratch.")
        elif operation != "read" and not files.is_lock(path):
            self._protect(path, operation)

    def _protect(self, path: Path, operation: files.Operation) -> None:
        if os.path.lexists(path) and self._is_users(path):
            self._channel.refuse(
                f"The script was stopped before it could {operation} {path}, which is outside the "
                "scratch folder; send its output to {dir}, or pass --cwd {dir} if it writes to a "
                "fixed relative path."
            )

    def _is_users(self, path: Path) -> bool:
        if "__pycache__" in path.parts or any(map(path.is_relative_to, (self._scratch, *_SYSTEM))):
            return False
        return not any(map(path.is_relative_to, made_outside(self._scratch)))


def _part_from_its_links(path: Path) -> None:
    """The audit's copy of a large checkpoint is a hard link to this very file."""
    if path.is_file() and path.stat().st_nlink > 1:
        with files.untold():
            shutil.copy2(path, apart := path.with_name(f".{path.name}.{os.getpid()}"))
            apart.replace(path)
