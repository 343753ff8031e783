"""The file that `save_state` writes: safetensors, with all other values as JSON in its header.

Format 2 adds the rank, the layout of each DTensor, and the parameters in each optimizer group.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from trainmem.errors import InputError
from trainmem.files import replacing
from trainmem.state.carriers import Key
from trainmem.state.checkpoints.encoding import decode
from trainmem.state.checkpoints.files import open_safetensors
from trainmem.state.checkpoints.formats import format_of

FORMAT = 2
MARK = "trainmem.state"

# Gets a value's key, a tensor of it, the device that it was saved from, and its sharding.
Placer = Callable[[Key, Tensor, str, Any], Tensor]


@dataclass(frozen=True)
class Header:
    parts: dict[str, str]  # the type of each saved object
    groups: dict[str, list[list[str]]] | None = None  # by optimizer: the parameters of each group
    rank: int = 0
    ranks: int | None = None  # format 1 does not say
    sharded: bool = False  # does this rank hold only a part of the weights or optimizer state?
    serial: int = 0  # counts the saves to this path, which all ranks make alike


class SavedState(dict[Key, Any]):
    header: Header

    @property
    def helper_keys(self) -> list[Key]:
        """Those of the objects inside optimizers and data sources, which older files lack."""
        parts = {*self.header.parts, *(key.owner for key in self if key.carrier == "schedule")}
        inside = (key for key in self if "." in key.owner and key.owner not in parts)
        return [key for key in inside if key.carrier in ("optimizer", "data")]


def write_state(
    path: Path, header: Header, entries: list[Any], tensors: Mapping[str, Tensor]
) -> None:
    from safetensors.torch import save_file

    text = json.dumps({"format": FORMAT, **asdict(header), "entries": entries})
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # what the umask allows; safetensors would make it 0600
        save_file(dict(tensors), draft, {MARK: text})
        draft.chmod(mode)


def read_header(path: Path) -> Header:
    return _opened(path)[1]


def read_state(
    path: Path, parameter: Callable[[str], Any] = str, place: Placer | None = None
) -> SavedState:
    """`parameter(name)` supplies what stands for a parameter in a value that points at one."""
    from safetensors import SafetensorError

    file, header, entries = _opened(path)

    def tensor(key: Key, name: str, device: str, sharding: Any) -> Tensor:
        stored = file.get_tensor(name)
        return place(key, stored, device, sharding) if place and device else stored

    state = SavedState()
    state.header = header
    try:
        for *key, tree in entries:
            state[Key(*key)] = decode(tree, partial(tensor, Key(*key)), parameter)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, SafetensorError):
        raise _damaged(path) from None
    return state


def _opened(path: Path) -> tuple[Any, Header, list[Any]]:
    if not path.is_file():
        raise InputError(f"There is no file at {path}; check the path.")
    if format_of(path) != "safetensors":
        raise InputError(f"{path} is not a safetensors file; check the path.")
    file = open_safetensors(path)
    if MARK not in (file.metadata() or {}):
        raise InputError(f"{path} was not written by trainmem.save_state; load it as it was saved.")
    try:
        fields = json.loads(file.metadata()[MARK])
        if (version := fields.pop("format")) in range(1, FORMAT + 1):
            entries = fields.pop("entries")
            return file, Header(**fields), entries
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged(path) from None
    raise InputError(f"{path} has format {version}, and this trainmem reads {FORMAT}; upgrade it.")


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged; go back to an earlier checkpoint.")
