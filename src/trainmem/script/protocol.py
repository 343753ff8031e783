"""What passes between the audit and a watched process: a plan going in, typed events coming out.

The *sync point* is the first training forward pass after the save, or after the load. There the
runs' states are compared. The *merge line* is the earlier line from which both runs take the same
way to it. No batch has been drawn on one side only there, so that is where state is put back.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

PLAN_VARIABLE = "TRAINMEM_AUDIT_PLAN"
SERVER_VARIABLE = "TRAINMEM_AUDIT_SERVER"
ROOT_VARIABLE = "TRAINMEM_AUDIT_PID"  # tells the process that the audit starts from its children
MADE = "made.jsonl"  # in scratch: the paths that the runs have created outside it
# A suspect that is no variable: the order of the batches, hidden in some iterator.
BATCH_ORDER = "data:order"
SKETCH = 31  # numbers that stand for one difference of tensors

Line = list[Any]  # a function, a line of it, and the number of the visit to that line


class Message:
    """Travels as one line of JSON."""

    _types: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Message._types[cls.__name__] = cls

    def encoded(self) -> bytes:
        return _ENCODER.encode(self).encode() + b"\n"


_ENCODER = json.JSONEncoder(default=lambda value: {"@": type(value).__name__, **vars(value)})


def decoded(line: bytes) -> Any:
    def typed(fields: dict[str, Any]) -> Any:
        return Message._types[fields.pop("@")](**fields) if "@" in fields else fields

    return json.loads(line, object_hook=typed)


@dataclass(frozen=True)
class SavePoint(Message):
    """Where in training the audited save is made."""

    update: int
    passes: int  # training forward passes between that update and the save
    within_update: bool = False  # the save came before that update's step, after its forward pass
    trigger: str | None = None  # for a save in the background: the call that starts one


@dataclass(frozen=True)
class Plan(Message):
    scratch: str  # everything under it may be written
    dir: str  # what {dir} stands for
    out: str  # this run's own folder
    host: str  # the machine that the audit runs on
    role: str = "reference"  # a key of `roles.ROLES`
    seed: int | None = None
    deterministic: bool = False
    knows_dir: bool = True  # whether the command or its working folder mention {dir}
    impact: bool = False

    # Which save, and how far beyond it.
    after: int = 1  # the least update that the audited save may follow
    save_point: SavePoint | None = None  # if an earlier run has found it
    signal: int | None = None  # to send after update `after`
    steps: int | None = None  # stop this many updates after the save
    limit: int | None = None  # the number of updates that the reference has after its save
    ends: bool = False  # whether the reference ended there by itself
    sites: list[list[str]] = field(default_factory=list)  # where training calls a module
    functions: list[str] = field(default_factory=list)  # those that hold the training loop
    merge_lines: dict[str, Line] = field(default_factory=dict)  # by rank

    # The folders of earlier runs.
    reference: str | None = None  # has the snapshot at the sync point
    details: str | None = None  # has the snapshot at the merge line, batches and gradients
    graft: str | None = None  # has the weights and optimizer state to go on from

    # What this run keeps and does.
    keep_checkpoint: bool = False
    keep_details: bool = False
    keep_batches: bool = False
    checkpoint: list[str] = field(default_factory=list)  # the audited save's files, to look into
    repair: list[str] = field(default_factory=list)
    replay: int = 0  # updates for which to take the reference's gradients
    averages: list[str] = field(default_factory=list)  # those that move
    redraw: int | None = None  # a seed for the global generators at the sync point
    save_block: list[Any] | None = None  # function, first line, last line and update
    undo_only: str | None = None

    @property
    def resuming(self) -> bool:
        return self.role in ("resume", "repair")

    def file(self, name: str) -> Path:
        return Path(self.out, name)

    def write(self) -> Path:
        self.file("plan.json").write_bytes(self.encoded())
        return self.file("plan.json")


# Files in a run's folder.
EVENTS = "events"  # a folder, with one file for each process that has something to say
LIFELINE = "lifeline"  # the audit holds a lock on it for as long as the run may live
CHECKPOINT = "checkpoint"  # the copy of {dir}
COPIED = "copied"  # exists once that copy is whole
SAVE_BEGAN = "save-began"  # its time is that of the audited save's start


def rank_output(folder: str, rank: int) -> Path:
    return Path(folder, f"output-{rank}.txt")


def rank_terminated(folder: str, rank: int) -> Path:
    """Empty until the rank gets SIGTERM."""
    return Path(folder, f"terminated-{rank}.txt")


@dataclass(frozen=True)
class Lost(Message):
    """Where a value was lost on its way through the checkpoint."""

    stage: str  # "not saved", "saved wrong" or "not loaded"
    cause: str  # a key of the audit's advice
    saved: str = ""  # what the checkpoint holds in its place
    loaded_at: str | None = None  # the line that loads this very object


@dataclass(frozen=True)
class Suspect(Message):
    """One carrier of one object, or one variable, that differs from the reference."""

    name: str
    carrier: str | None  # None for a plain value
    path: str
    what: str
    example: str
    reference: str
    resumed: str
    checksum: str = ""  # of the resumed value
    parent: str = ""  # the object that a plain value belongs to
    form: str = "collection"
    own: bool = True  # held by the user's code, not inside a library
    used: bool = False  # read by the user's code, other than to print it
    constant: bool = False  # in the reference, from its first update to its save
    reset: bool = False  # the resumed value is the one that training starts with
    lost: Lost | None = None
    ranks: list[int] = field(default_factory=list)
