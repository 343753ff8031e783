"""A suspect: something that differs between the reference and the resume after the load."""

from dataclasses import dataclass, field
from typing import Literal

from trainmem.launch.protocol import Message
from trainmem.observe.places import Location, Reach
from trainmem.state.fingerprint import Standing

# Two suspects that are no one object.
BATCH_IN_HAND = "data:batch"  # the variables that hold the first batch after the load
BATCH_ORDER = "data:order"  # the order of the batches, hidden in some iterator
PREPARED_DIFFERENTLY = "the same rows, prepared differently"  # what the second may turn out to be

Stage = Literal["not saved", "saved wrong", "not loaded"]
Cause = Literal[
    "absent",
    "cast by the save",
    "another value",
    "the average",
    "cast by the load",
    "rearranged",
    "changed after the load",
    "overwritten",
    "never loaded",
    "not set",
]
Place = Literal["before the loop", "head of the loop", "in the loop"]
Form = Literal["count", "array", "number", "collection", "text"]  # the likeliest to matter first
BrokenLink = Literal[
    "another object", "groups", "tensors", "order", "shared state", "requires_grad", "tie"
]


@dataclass(frozen=True)
class Change(Message):
    """A line that overwrites a value or draws from it, between the load and the next update."""

    line: str
    place: Place


@dataclass(frozen=True)
class Lost(Message):
    """Where a value was lost on its way through the checkpoint."""

    cause: Cause
    saved: str = ""  # what the checkpoint holds in its place
    loaded_at: Location | None = None  # the line that loads this very object
    change: Change | None = None
    drawn_after_save: str = ""  # the last line at which only the uninterrupted run draws from it

    @property
    def stage(self) -> Stage:
        if self.cause == "absent":
            return "not saved"
        if self.cause in ("cast by the save", "another value", "the average"):
            return "saved wrong"
        return "not loaded"


@dataclass(frozen=True)
class Suspect(Message):
    """One carrier of one object, or one variable."""

    name: str  # "carrier:owner"
    carrier: str | None  # None for a plain value
    path: str
    what: str
    example: str
    reference: str
    resumed: str
    checksum: str = ""  # of the resumed value
    parent: str = ""  # the object that a plain value belongs to
    form: Form = "collection"
    link: BrokenLink | None = None  # for wiring
    users: bool = True  # held by the user's code, not inside a library
    is_variable: bool = False  # and not a module, an optimizer or the like
    in_scheduler: bool = False
    in_callback: bool = False  # of `Trainer`
    reach: Reach | None = None  # where the rest of the script would act on it
    overwritten: bool = False  # a copy of the weights that the script fills anew
    idle: bool = False  # the rest of the script neither trains on it, changes it nor saves it
    shuffles: bool = False  # a generator that the sampler of the training data holds
    parts: list[str] = field(default_factory=list)  # of an optimizer; see `optimizer_part`
    standing: Standing = "open"  # what the comparison says by itself
    constant: bool = False  # in the reference, from its first update to its save
    reset: bool = False  # the resumed value is the one that training starts with
    absent: bool = False  # the resume has no such value
    same_rows: str = ""  # for the batch in hand: its indices or labels, if those are equal
    lost: Lost | None = None
    error: str = ""  # why it could not be put back
    ranks: list[int] = field(default_factory=list)

    @property
    def owner(self) -> str:
        return self.name.partition(":")[2]
