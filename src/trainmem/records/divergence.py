"""Find the first step at which two records of one rank diverge, and in which checksums."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from trainmem.errors import InputError
from trainmem.records.log import Record
from trainmem.state.carriers import INPUTS, WIRING
from trainmem.state.divergence import (
    UNKNOWN,
    Divergence,
    carrier_of,
    first_divergence,
    same_checksum,
)

_SETTINGS = ".settings"  # a module's floats, flags and text, which may be timers and paths


@dataclass(frozen=True)
class Comparison:
    steps: list[int]  # those that both records hold
    divergence: Divergence | None  # its index counts in `steps`
    lost: bool  # did a resume at that step fail to restore the first of its names?
    logged: tuple[set[str], set[str]]
    settings: list[str]  # modules whose settings differed up to that step
    weights_step: int | None  # the first step at which the weights differ

    @property
    def step(self) -> int:
        """That of the divergence, or else the last one compared."""
        return self.steps[self.divergence.index if self.divergence else -1]

    @property
    def names(self) -> tuple[str, ...]:
        return self.divergence.names if self.divergence else ()

    @property
    def carrier(self) -> str | None:
        """The one that diverges first, if it can be singled out."""
        carriers = list(dict.fromkeys(map(carrier_of, self.names)))
        clear = self.lost or len(carriers) == 1 or (carriers and carriers[0] in INPUTS)
        return carriers[0] if clear else None


def compare(a: Record, b: Record) -> Comparison:
    if not (steps := sorted(a.steps.keys() & b.steps.keys())):
        raise InputError(
            f"{a.folder} and {b.folder} have no step in common, so there is nothing to compare."
        )
    logged = (_names(a.rows), _names(b.rows))
    shared = (logged[0] & logged[1]) - _idle(a, b, logged[0])
    settings = {name for name in shared if name.endswith(_SETTINGS)}
    first = first_divergence(_differing(a, b, step, shared - settings) for step in steps)
    so_far = steps[: first.index + 1] if first else steps
    changed = {name for step in so_far for name in _differing(a, b, step, settings)}
    modules = sorted(name.partition(":")[2].removesuffix(_SETTINGS) for name in changed)
    if first is None:
        return Comparison(steps, None, False, logged, modules, None)
    lost = [
        name for name in first.names if _lost(a, so_far[-1], name) or _lost(b, so_far[-1], name)
    ]
    first = Divergence(first.index, tuple(dict.fromkeys([*lost, *first.names])))
    weights = [name for name in shared if carrier_of(name) == "weights"]
    weights_step = next((step for step in steps if _differing(a, b, step, weights)), None)
    return Comparison(steps, first, bool(lost), logged, modules, weights_step)


def _names(rows: Iterable[dict[str, Any]]) -> set[str]:
    return {name for row in rows for name, value in row["state"].items() if value != UNKNOWN}


def _differing(a: Record, b: Record, step: int, names: Iterable[str]) -> list[str]:
    in_a, in_b = a.steps[step]["state"], b.steps[step]["state"]
    if in_a == in_b:
        return []
    return [name for name in names if not same_checksum(in_a.get(name), in_b.get(name))]


def _idle(a: Record, b: Record, names: set[str]) -> set[str]:
    """Generators that nothing draws from, which most scripts leave unseeded; but not a module's."""
    modules = (name.removeprefix(f"{WIRING}:") for name in names if carrier_of(name) == WIRING)
    owned = tuple(f"rng:{module}." for module in modules)
    others = (name for name in names if name.startswith("rng:") and not name.startswith(owned))
    return {name for name in others if not (_moves(a, name) or _moves(b, name))}


def _moves(record: Record, name: str) -> bool:
    pairs = (pair for pair in pairwise(record.rows) if pair[0]["start"] == pair[1]["start"])
    return not all(same_checksum(a["state"].get(name), b["state"].get(name)) for a, b in pairs)


def _lost(record: Record, step: int, name: str) -> bool:
    """Did a process begin at this step with another value than the step before had left?"""
    earlier, row = record.steps.get(step - 1), record.steps[step]
    if earlier is None or earlier["start"] == row["start"]:
        return False
    before, left = record.start_of(row)["before"], earlier["state"]
    return name in before and not same_checksum(before[name], left.get(name))
