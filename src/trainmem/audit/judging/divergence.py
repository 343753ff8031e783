"""Where a run first differs from the reference, by the checksums of their updates."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from trainmem.launch.events import FirstBackward, Started, Update
from trainmem.launch.plans import RepairPlan
from trainmem.launch.runs import Run
from trainmem.launch.suspect import Suspect
from trainmem.state.carriers import TABLE
from trainmem.state.divergence import (
    BATCH,
    RNG,
    Divergence,
    average_path,
    by_cause,
    carrier_of,
    differing,
    first_divergence,
)

# Ways to differ that no checksum stands for. The result shows the part after the colon.
SHORTER = "other:shorter"
LONGER = "other:longer"
LOSS = "other:loss"
LENGTH = "other:length"  # either of those, between two training runs
INITIAL_WEIGHTS = "other:initial weights"


class Judge(Protocol):
    """Decides whether a resume agrees with the reference."""

    def adapted(self, plan: RepairPlan) -> RepairPlan:
        """The plan, with what this judge needs of the run."""

    def early_stop(self) -> Callable[[Run], bool]:
        """A test of whether one running resume is already known to differ."""

    def divergence(self, run: Run) -> Divergence | None: ...

    def carriers(self, run: Run) -> list[str]:
        """Each carrier whose checksums ever differ, the earliest first."""


@dataclass(frozen=True)
class BitForBit:
    reference: Run

    def adapted(self, plan: RepairPlan) -> RepairPlan:
        return plan

    def early_stop(self) -> Callable[[Run], bool]:
        scan = Scan(self.reference.updates, self.reference.averages)
        return lambda run: scan(run.updates) is not None

    def divergence(self, run: Run) -> Divergence | None:
        first = Scan(self.reference.updates, self.reference.averages)(run.updates)
        return first or in_length(len(self.reference.updates), len(run.updates))

    def carriers(self, run: Run) -> list[str]:
        pairs = zip(self.reference.updates, run.updates, strict=False)
        averages = self.reference.averages
        return carriers_of(name for pair in pairs for name in differences(*pair, averages))


@dataclass
class Scan:
    """Finds the first update that differs in a growing list, looking at each only once."""

    reference: list[Update]
    averages: list[str]
    _agreed: int = 0

    def __call__(self, updates: list[Update]) -> Divergence | None:
        start = self._agreed
        end = min(len(self.reference), len(updates))
        pairs = zip(self.reference[start:end], updates[start:end], strict=True)
        first = first_divergence((self._outcomes(*pair) for pair in pairs), start)
        self._agreed = first.index if first else end
        return first

    def _outcomes(self, first: Update, second: Update) -> list[str]:
        names = differences(first, second, self.averages)
        outcomes = [name for name in names if is_outcome(carrier_of(name))]
        # By their text, so that a NaN equals a NaN.
        return outcomes or ([LOSS] if repr(first.loss) != repr(second.loss) else [])


def is_outcome(carrier: str) -> bool:
    """A difference counts once it reaches one. A generator or a rate may differ to no effect."""
    return carrier == "data" or TABLE[carrier].in_model


def differences(first: Update, second: Update, averages: Iterable[str] = ()) -> tuple[str, ...]:
    """The names of the checksums that differ. Of the weight copies, only `averages` count."""
    names = differing(first.state, second.state)
    # Of several access paths to an average, one may lead to a loaded checkpoint's stale copy.
    by_path = defaultdict(list)
    for name in first.state.keys() & second.state.keys() & set(averages):
        by_path[average_path(name)].append(name)
    lost = [aliases[0] for aliases in by_path.values() if set(aliases) <= set(names)]
    return by_cause([*lost, *(name for name in names if carrier_of(name) != "average")])


def is_stale_gradient(suspect: Suspect, reference: Run, resumed: Run) -> bool:
    """Is it left over from the last update, and dropped before the next?"""

    def clears(run: Run) -> bool:
        return all(event.cleared for event in run.all(FirstBackward))

    if suspect.carrier != "gradients":
        return False
    return clears(reference) and (clears(resumed) or suspect.absent)


def draws_differ(first: Update, second: Update) -> bool:
    return not {BATCH, RNG}.isdisjoint(differences(first, second))


def carriers_of(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(carrier_of, names)))


def in_length(expected: int, made: int) -> Divergence | None:
    if made == expected:
        return None
    return Divergence(min(expected, made), (SHORTER if made < expected else LONGER,))


def update_of(updates: list[Update], divergence: Divergence) -> int:
    """The number of the update at which it lies, which may be the one after the last."""
    if divergence.index < len(updates):
        return updates[divergence.index].step
    return updates[-1].step + 1 if updates else 1


class Unrepeated:
    """Finds where a second training run differs from the first. Its index counts in `updates`."""

    def __init__(self, reference: Run) -> None:
        self._reference = reference
        self.updates = reference.early + reference.updates
        self._scan = Scan(self.updates, reference.averages)

    def __call__(self, repeat: Run, *, finished: bool = False) -> Divergence | None:
        started = self._reference.by_rank(Started)
        for rank, events in repeat.by_rank(Started).items():
            if rank in started and events[0] != started[rank][0]:
                return Divergence(0, (INITIAL_WEIGHTS,))
        repeated = repeat.early + repeat.updates
        if first := self._scan(repeated):
            if RNG in differences(self.updates[first.index], repeated[first.index]):
                return Divergence(first.index, (*first.names, RNG))
            return first
        # A save by the clock falls elsewhere in the second run, and moves its bound with it.
        same_save = len(repeat.early) == len(self._reference.early)
        if finished and same_save and len(repeated) != len(self.updates):
            return Divergence(min(len(repeated), len(self.updates)), (LENGTH,))
        return None
