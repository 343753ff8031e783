"""What a watched process tells the audit."""

from dataclasses import dataclass, field
from typing import Any

from trainmem.script.protocol import Line, Message, SavePoint, Suspect

# The process


@dataclass(frozen=True)
class Attached(Message):
    """The process that the audit started is a Python that loads the watcher."""

    words: list[str]  # that started it
    arguments: int  # how many of them are the script's own


@dataclass(frozen=True)
class Imported(Message):
    """The installed modules that it imported before it changed its environment."""

    modules: list[str]


@dataclass(frozen=True)
class Joined(Message):
    rank: int
    world_size: int
    host: str
    pid: int


@dataclass(frozen=True)
class Exiting(Message):
    time: float
    crashed: bool  # by an exception
    by_peer: bool = False  # which only says that a collective failed


@dataclass(frozen=True)
class Usage(Message):
    memory: int  # bytes at the peak
    cores: float  # kept busy since the sync point
    accelerated: bool
    networked: bool  # it has a process group, and so a port


@dataclass(frozen=True)
class Note(Message):
    text: str


# A process that has sent one of these three waits to be killed.


@dataclass(frozen=True)
class Refused(Message):
    reason: str


@dataclass(frozen=True)
class Broken(Message):
    traceback: str


@dataclass(frozen=True)
class StoppedEarly(Message):
    """It has done all that the plan asks for."""


# Training


@dataclass(frozen=True)
class Started(Message):
    weights: str  # a checksum, before the first update


@dataclass(frozen=True)
class FirstUpdate(Message):
    optimizer_count: int | None


@dataclass(frozen=True)
class FirstBackward(Message):
    cleared: bool  # were the gradients zeroed between the sync point and it?


@dataclass(frozen=True)
class Update(Message):
    """Checksums after one update."""

    update: int
    synced: bool  # does it follow the sync point?
    batches: str
    rng: str
    schedule: str
    weights: str
    buffers: str
    skipped: bool
    loss: float | None
    labels: str = ""  # for --impact: of a loader's batch, or of its whole numbers if it has any
    averages: dict[str, str] = field(default_factory=dict)
    moving: list[str] = field(default_factory=list)


# Saves and loads


@dataclass(frozen=True)
class Saved(Message):
    update: int
    files: list[str]


@dataclass(frozen=True)
class SaveFound(Message):
    """A save that this run cannot take a snapshot of. The next run is told where it is."""

    point: SavePoint
    files: list[str]
    location: str | None
    block: list[Any] | None = None


@dataclass(frozen=True)
class Synced(Message):
    point: SavePoint
    files: list[str]  # written, or read
    location: str | None  # the user's line that wrote or read the first of them
    lines: list[Line]
    sites: list[list[str]]
    new_site: bool = False
    block: list[Any] | None = None  # the function and the lines that save


@dataclass(frozen=True)
class Holding(Message):
    """It waits for the audit to copy {dir}."""


# State


@dataclass(frozen=True)
class Kept(Message):
    """The reference has taken its snapshot."""

    source: str  # the loader or the variables that the batches come from
    draws: bool  # has training drawn from the generators of `random` or NumPy?


@dataclass(frozen=True)
class Compared(Message):
    suspects: list[Suspect]


@dataclass(frozen=True)
class Repaired(Message):
    suspects: list[Suspect]
    others: list[str] = field(default_factory=list)  # put back without a comparison


@dataclass(frozen=True)
class Undone(Message):
    suspects: list[Suspect]


@dataclass(frozen=True)
class Recorded(Message):
    """The gradients and weights of this many updates are on the disk."""

    updates: int
    full: bool  # no more will follow


@dataclass(frozen=True)
class Replayed(Message):
    """How far one update is from the reference's, given the reference's weights before it.

    Each list has an entry for each of `kinds`: one for the gradients, one for the buffers, one
    for each average, and one for each weight.
    """

    kinds: list[str]
    gaps: list[float]  # L2 distances
    sizes: list[float]  # L2 norms of the reference's values
    slack: list[float]  # gaps that a few roundings in this dtype explain
    sketches: str  # of the differences, as float32 in base64; see `actions.replay`


@dataclass(frozen=True)
class DamageMeasured(Message):
    curve: list[dict[str, Any]]
    ordinary: dict[str, float | None]
    metric: str
