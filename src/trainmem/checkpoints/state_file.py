"""The file that `save_state` writes: safetensors, with all other values as JSON in its header."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainmem.checkpoints.encoding import decode
from trainmem.checkpoints.files import open_safetensors
from trainmem.checkpoints.formats import format_of
from trainmem.errors import InputError
from trainmem.state.carriers import Key

FORMAT = 1
MARK = "trainmem.state"


class SavedState(dict[Key, Any]):
    parts: dict[str, str]  # the type of each saved object


def read_state(path: Path, parameter: Callable[[str], Any] = str) -> SavedState:
    """`parameter(name)` supplies what stands for a parameter in a value that points at one."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}; check the path.")
    if format_of(path) != "safetensors":
        raise InputError(f"{path} is not a safetensors file; check the path.")
    file = open_safetensors(path)
    if MARK not in (file.metadata() or {}):
        raise InputError(f"{path} was not written by trainmem.save_state; load it as it was saved.")
    header = json.loads(file.metadata()[MARK])
    state = SavedState(
        (Key(*key), decode(tree, lambda name, _: file.get_tensor(name), parameter))
        for *key, tree in header["entries"]
    )
    state.parts = header["parts"]
    return state
