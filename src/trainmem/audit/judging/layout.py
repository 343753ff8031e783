"""Compare two runs whose state and batches are spread differently over ranks and passes."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from trainmem.launch.events import GlobalStep, Whole
from trainmem.launch.runs import Run
from trainmem.state.carriers import TABLE, Key
from trainmem.state.divergence import average_path
from trainmem.state.fingerprint import Entry, Fingerprint, compare

_SAME_RATE = 1e-9  # relative; a schedule that is scaled by the ranks may round otherwise
# Of the first update's length. Sums in another order move it far less, but in 16 bits each weight's
# last bit may flip.
SAME_UPDATE = 0.05


class Missing(NamedTuple):
    """Values that the resume does not have."""

    carrier: str
    owner: str
    keys: list[Key]
    ranks: list[int]


@dataclass(frozen=True)
class RowComparison:
    first: int | None  # the index of the first update whose global batch differs
    repeated: int
    skipped: int
    sizes: tuple[int, int]  # of the first global batch, before and after
    passes: tuple[int, int]  # on each rank
    comparable: bool


def missing_state(reference: Run, resumed: Run) -> list[Missing]:
    """Put each run's state together from its ranks, and compare the two."""
    flat_owners = _flat_owners(reference, resumed)
    copies = _saved_copies(reference, flat_owners)
    keys: dict[tuple[str, str], dict[Key, None]] = defaultdict(dict)
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for rank, now in _whole_states(resumed, flat_owners).items():
        present = {(key.carrier, entry.checksum) for key, entry in now.items()}
        saved = {}
        for key, entries in copies.items():
            if key in now:  # any rank's copy is a right one
                alike = (entry for entry in entries if entry.checksum == now[key].checksum)
                saved[key] = next(alike, entries[0])
            elif not any((key.carrier, entry.checksum) in present for entry in entries):
                saved[key] = entries[0]  # and not only renamed by a wrapper
        for mismatch in compare(saved, now):
            if lost := [*mismatch.changed, *mismatch.missing]:
                keys[mismatch.carrier, mismatch.owner] |= dict.fromkeys(lost)
                ranks[mismatch.carrier, mismatch.owner].add(rank)
    return [Missing(*place, list(keys[place]), sorted(ranks[place])) for place in keys]


def _saved_copies(reference: Run, flat_owners: dict[str, str]) -> dict[Key, list[Entry]]:
    """Each rank's version of each value. A copy of the weights counts only if it moves."""
    moving = [f"{average_path(name)}." for name in reference.averages]
    copies: dict[Key, list[Entry]] = defaultdict(list)
    for state in _whole_states(reference, flat_owners).values():
        for key, entry in state.items():
            is_idle = key.carrier == "average" and not any(
                path.startswith(f"{key.owner}.") for path in moving
            )
            if not is_idle and entry not in copies[key]:
                copies[key].append(entry)
    return copies


def _flat_owners(reference: Run, resumed: Run) -> dict[str, str]:
    """If either run has flat shards: for each carrier that is cut so, one name for its owners."""
    if not any(whole.is_flat for run in (reference, resumed) for whole in run.all(Whole)):
        return {}
    keys = (key for whole in reference.all(Whole) for key in whole.fingerprint)
    return {key.carrier: key.owner for key in keys if TABLE[key.carrier].feeds_step}


def _whole_states(run: Run, flat_owners: dict[str, str]) -> dict[int, Fingerprint]:
    """For each rank: its own values, the sums of the shards, and what only other ranks hold."""
    by_rank = {rank: events[0].fingerprint for rank, events in run.by_rank(Whole).items()}
    shared: Fingerprint = {}
    for fingerprint in by_rank.values():
        for key, entry in fingerprint.items():
            if entry.spread == "shard" and key in shared:
                total = int(shared[key].checksum) + int(entry.checksum)
                entry = entry._replace(checksum=str(total % 2**64))
            shared[key] = entry
    totals = _flat_totals(run, flat_owners)
    without_moments = _ranks_without_moments(by_rank)
    states = {}
    for rank, fingerprint in by_rank.items():
        state = shared | {key: e for key, e in fingerprint.items() if e.spread != "shard"}
        state = {key: entry for key, entry in state.items() if key.carrier not in flat_owners}
        state |= totals
        if rank in without_moments:
            state = {key: entry for key, entry in state.items() if key.carrier != "optimizer"}
        states[rank] = state
    return states


def _ranks_without_moments(by_rank: dict[int, Fingerprint]) -> list[int]:
    """Those whose optimizer is empty, while the others hold copies of it and not shares."""
    held = {
        rank: frozenset(key for key in fingerprint if key.carrier == "optimizer")
        for rank, fingerprint in by_rank.items()
    }
    if len(set(filter(None, held.values()))) > 1:
        return []
    return [rank for rank, keys in held.items() if not keys]


def _flat_totals(run: Run, flat_owners: dict[str, str]) -> Fingerprint:
    """Flat shards have no known places, so only each slot's sum over all elements is compared."""
    # What several ranks have alike is a copy, as the weights are under ZeRO 1 and 2.
    distinct = {
        (key, entry.checksum, total)
        for whole in run.all(Whole)
        for (key, entry), total in zip(whole.fingerprint.items(), whole.in_any_order, strict=True)
        if key.carrier in flat_owners
    }
    sums: Counter[Key] = Counter()
    scalars: dict[Key, set[str]] = defaultdict(set)
    for key, checksum, total in distinct:
        slot = Key(key.carrier, flat_owners[key.carrier], slot=key.slot)
        if total is None:
            scalars[slot].add(checksum)
        else:
            sums[slot] += total
    checksums = {slot: ",".join(sorted(values)) for slot, values in scalars.items()}
    checksums |= {slot: str(total % 2**64) for slot, total in sums.items()}
    return {key: Entry(key, "state", "shard", True, checksums[key]) for key in sorted(checksums)}


def steps_of(run: Run) -> tuple[list[list[GlobalStep]], list[list[GlobalStep]]]:
    """For each update the steps of all ranks: before the sync point, and after it."""
    joined = list(map(list, zip(*run.by_rank(GlobalStep).values(), strict=False)))
    return joined[: len(run.early)], joined[len(run.early) :]


def _batch(steps: list[GlobalStep]) -> set[int]:
    return {row for step in steps for row in step.rows}


def compare_rows(reference: Run, resumed: Run) -> RowComparison:
    before, expected = steps_of(reference)
    pairs = list(zip(expected, steps_of(resumed)[1], strict=False))
    right, got = ([_batch(pair[side]) for pair in pairs] for side in (0, 1))
    owed, given = (Counter(row for batch in side for row in batch) for side in (right, got))
    earlier = set().union(*map(_batch, before))
    surplus = given - owed
    known = earlier | set().union(*map(_batch, expected))
    return RowComparison(
        first=next(
            (at for at, pair in enumerate(zip(right, got, strict=True)) if pair[0] != pair[1]), None
        ),
        repeated=sum(count for row, count in surplus.items() if row in earlier or row in owed),
        skipped=sum((owed - given).values()),
        sizes=(len(right[0]), len(got[0])),
        passes=(pairs[0][0][0].passes, pairs[0][1][0].passes),
        comparable=not known.isdisjoint(given),
    )


def first_other_rate(reference: Run, resumed: Run) -> tuple[int, float, float] | None:
    """The update's index, the right rate and the resume's."""
    pairs = zip(steps_of(reference)[1], steps_of(resumed)[1], strict=False)
    for index, (expected, steps) in enumerate(pairs):
        # The number of steps in an update may follow the layout, as under ZeRO-3.
        right = sorted(set(expected[0].rates))
        for rates in (sorted(set(step.rates)) for step in steps):
            for one, other in zip(right, rates, strict=False):
                if not math.isclose(one, other, rel_tol=_SAME_RATE):
                    return index, one, other
    return None


def drawing(run: Run) -> list[str]:
    """The generators from which the first pass after the sync point draws."""
    return list(dict.fromkeys(name for step in steps_of(run)[1][0] for name in step.drew))


def ranks_that_draw_alike(reference: Run, resumed: Run) -> dict[str, list[int]]:
    """By generator, of those of which every rank had its own."""
    alike = {}
    for name in drawing(reference):
        before, after = (
            {rank: events[0].generators.get(name) for rank, events in run.by_rank(Whole).items()}
            for run in (reference, resumed)
        )
        counts = Counter(after.values())
        twins = [rank for rank, state in after.items() if counts[state] > 1]
        if twins and len(set(before.values())) == len(before) > 1:
            alike[name] = twins
    return alike


def update_gap(reference: Run, resumed: Run) -> float | None:
    """The first updates' distance, as a part of their length. None if they need not agree."""
    if drawing(reference) or reference.all(Whole)[0].mixes_rows:
        return None

    def moved(run: Run) -> list[float]:
        steps = steps_of(run)[1][0]
        shares = {tuple(step.moved) for step in steps}  # a rank with all weights has one copy
        if not run.all(Whole)[0].is_shared:
            shares = {tuple(steps[0].moved)}
        return [sum(column) for column in zip(*shares, strict=True)]

    right, got = moved(reference), moved(resumed)
    return math.dist(right, got) / length if (length := math.hypot(*right)) else None
