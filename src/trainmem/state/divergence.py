"""Checksums by update, as a record and an audit both keep them, and where two series first differ.

A checksum's name is "carrier:owner", such as "weights:model". This imports no torch.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainmem.state.carriers import TABLE

Checksums = dict[str, str]
BATCH = "data:batch"
RNG = "rng:torch"
SCHEDULE = "schedule:optimizer"
WEIGHTS = "weights:model"
BUFFERS = "buffers:model"
SKIPPED = "scaler:skipped"  # "True" if a scaler skipped the update
# Of a few values only. Every row of a `Recorder` has the first, and some rows of a watch have all.
WEIGHTS_SAMPLE = "weights:sample"
SLOTS_SAMPLE = "optimizer:sample"
BUFFERS_SAMPLE = "buffers:sample"
RATES_SAMPLE = "schedule:sample"
UNKNOWN = "?"  # in place of a checksum that was not taken, or of its part after the "+"


@dataclass(frozen=True)
class Divergence:
    index: int  # of the first compared update that differs
    names: tuple[str, ...]  # of what differs there, the likeliest cause first


def combined(parts: Iterable[Any]) -> str:
    """One checksum of several checksums or scalars, in order."""
    return hashlib.blake2b(repr(list(parts)).encode(), digest_size=8).hexdigest()


def carrier_of(name: str) -> str:
    carrier = name.partition(":")[0]
    return carrier if carrier in TABLE else "other"


def average_name(path: str, access_path: int) -> str:
    """An average has a checksum for each way in which the script reaches it."""
    return f"average:{path}#{access_path}"


def average_path(name: str) -> str:
    return name.partition(":")[2].rpartition("#")[0]


def same_checksum(first: str | None, second: str | None) -> bool:
    """As far as both are known. None stands for a value that did not exist."""
    if UNKNOWN in (first, second):
        return True
    if first and second and (first.endswith(UNKNOWN) or second.endswith(UNKNOWN)):
        return first.partition("+")[0] == second.partition("+")[0]
    return first == second


def differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The names that both have, with other checksums."""
    return [name for name, value in first.items() if second.get(name, value) != value]


def by_cause(names: Iterable[str]) -> tuple[str, ...]:
    """What an update reads comes before what it computes."""
    return tuple(sorted(set(names), key=lambda name: (TABLE[carrier_of(name)].causal_place, name)))


def first_divergence(differences: Iterable[Collection[str]], start: int = 0) -> Divergence | None:
    """From the names that differ at each update. The first of those updates has index `start`."""
    for index, names in enumerate(differences, start):
        if names:
            return Divergence(index, by_cause(names))
    return None
