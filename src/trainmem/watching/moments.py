"""What a watch knows of a job at one moment, as plain data. This imports no torch."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainmem.state.carriers import Key
from trainmem.state.divergence import combined
from trainmem.state.fingerprint import Entry, Fingerprint

FROM_THE_LOADER = "a DataLoader"  # in `Moment.batch`, and no variable's name
ROW_INDICES = "the rows' indices"  # in `Row.batch`, beside that and the variables
# The columns of a row that tell the causes of a jump apart.
GRADIENT_NORM = "gradient_norm"
OVER_SECOND_MOMENT = "gradient_over_v"  # the root of the mean of g²/v, in the weight with the most
IN_EVAL_MODE = "in_eval_mode"  # modules
OPTIMIZER_STEPS = "optimizer_steps"
LOSS_SCALE = "scale"
EPOCH = "epoch"  # counted in this process


class Names(NamedTuple):
    """By which another process can find the same object."""

    type_name: str
    labels: list[str]  # the ways in which the script reaches it
    kind: str  # such as "module", "optimizer" or "variable"


class LoaderPlace(NamedTuple):
    """How far the DataLoader that feeds training has got in its epoch."""

    yielded: int
    left: int | None  # None if its length is not known
    restarts: bool  # its sampler is one of torch's, which cannot begin in the middle
    has_fixed_order: bool = False  # the epoch's order was not drawn from a generator
    was_put_back: bool = False  # by --keep, which has seen the epoch begin as it did


@dataclass
class Moment:
    """A save, or the first update after a save or a load, on one rank."""

    entries: Fingerprint = field(default_factory=dict)
    names: dict[str, Names] = field(default_factory=dict)  # by owner
    loader: LoaderPlace | None = None
    swaps_weights: bool = False  # a schedule-free optimizer saves other weights than it trains
    is_partial: bool = False  # the search for state stopped at its limit
    writes: dict[str, int] = field(default_factory=dict)  # in place, to each module's buffers
    # At a save. Checksums from the first update of all, by path, and landmarks, by generator.
    fresh: dict[str, str] = field(default_factory=dict)
    landmarks: dict[str, int] = field(default_factory=dict)
    usual_writes: dict[str, float] = field(default_factory=dict)  # in one update, so far
    # The line of each function of the user's that was running, and a checksum of its text.
    lines: dict[str, tuple[int, str]] = field(default_factory=dict)
    # At an update. Checksums of the batch, by the variable or the loader that it was found in.
    batch: dict[str, str] = field(default_factory=dict)
    advances: dict[str, int] = field(default_factory=dict)  # each generator's, since the save
    # Beside a resume. Paths that were further names of one object, and there hold another.
    split: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        groups: dict[tuple[str, ...], list[Any]] = defaultdict(list)
        for key, role, spread, moved, checksum, whole_number in self.entries.values():
            value = (key.name, key.slot, moved, checksum, whole_number)
            groups[key.carrier, key.owner, role, spread].append(value)
        return {**vars(self), "entries": [(*group, values) for group, values in groups.items()]}

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Moment":
        moment = cls(**stored)
        moment.entries = {}
        for carrier, owner, role, spread, values in stored["entries"]:
            for name, slot, *rest in values:
                key = Key(carrier, owner, name, slot)
                moment.entries[key] = Entry(key, role, spread, *rest)
        moment.names = {owner: Names(*names) for owner, names in stored["names"].items()}
        moment.loader = LoaderPlace(*stored["loader"]) if stored["loader"] else None
        return moment


def writes_between(module: str, earlier: Moment, later: Moment) -> int | None:
    if module not in earlier.writes or module not in later.writes:
        return None
    return later.writes[module] - earlier.writes[module]


def weights_checksum(entries: Fingerprint) -> str:
    """One of them all, whatever their names."""
    parts = sorted(entry.checksum for key, entry in entries.items() if key.carrier == "weights")
    return combined(parts)
