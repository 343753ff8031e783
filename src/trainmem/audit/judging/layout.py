"""Compare two runs whose state and batches are spread differently over ranks and passes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from trainmem.launch.events import GlobalStep, Piece, Whole
from trainmem.launch.runs import Run
from trainmem.state.divergence import average_path

_SAME_RATE = 1e-9  # relative; a schedule that is scaled by the ranks may round otherwise
# Of the first update's length. Sums in another order move it far less, but in 16 bits each weight's
# last bit may flip.
SAME_UPDATE = 0.05


class Missing(NamedTuple):
    """Values that the resume does not have."""

    carrier: str
    owner: str
    names: list[str]
    ranks: list[int]


@dataclass(frozen=True)
class Rows:
    first: int | None  # the index of the first update whose global batch differs
    repeated: int
    skipped: int
    sizes: tuple[int, int]  # of the first global batch, before and after
    passes: tuple[int, int]  # on each rank
    comparable: bool


def _pieces(run: Run) -> dict[int, list[Piece]]:
    return {rank: events[0].pieces for rank, events in run.by_rank(Whole).items()}


def _values(run: Run) -> dict[tuple[str, str, str], dict[int | None, object]]:
    """By carrier, owner and name: each rank's value, or under None that of the joined shards."""
    values: dict[tuple[str, str, str], dict[int | None, object]] = defaultdict(dict)
    for rank, pieces in _pieces(run).items():
        for piece in pieces:
            known = values[piece.carrier, piece.owner, piece.name]
            if piece.spread == "shard":
                known[None] = (int(str(known.get(None, 0))) + int(piece.value)) % 2**64
            else:
                known[rank] = piece.value
    return values


def missing_state(reference: Run, resumed: Run) -> list[Missing]:
    flat = {
        piece.carrier
        for run in (reference, resumed)
        for piece in _every(run)
        if piece.spread == "flat"
    }
    now = _values(resumed)
    present = {(key[0], value) for key, values in now.items() for value in values.values()}
    moving = {average_path(name) for name in reference.averages}
    lost: dict[tuple[str, str], tuple[list[str], set[int | None]]] = {}
    for key, right in _values(reference).items():
        carrier, owner, name = key
        is_idle = carrier == "average" and not any(
            f"{path}.".startswith(f"{owner}.") for path in moving
        )
        if carrier in flat or is_idle:
            continue
        if key in now:
            wrong = {rank for rank, value in now[key].items() if value not in right.values()}
        else:  # a wrapper may have changed its name
            wrong = (
                set() if any((carrier, value) in present for value in right.values()) else {None}
            )
        if wrong:
            names, ranks = lost.setdefault((carrier, owner), ([], set()))
            names.append(name.rpartition(":")[0].strip(":").replace(":", "."))
            ranks |= wrong
    everyone = list(range(resumed.world_size))
    found = [
        Missing(
            *place,
            names,
            everyone if None in ranks else [rank for rank in everyone if rank in ranks],
        )
        for place, (names, ranks) in lost.items()
    ]
    return [*found, *_missing_flat(reference, resumed, flat), *_without_moments(resumed, found)]


def _without_moments(resumed: Run, found: list[Missing]) -> list[Missing]:
    """Ranks whose optimizer is empty, while those of others hold every tensor's moments."""
    held = {
        rank: {piece.name for piece in pieces if piece.carrier == "optimizer"}
        for rank, pieces in _pieces(resumed).items()
    }
    owners = [piece.owner for piece in _every(resumed) if piece.carrier == "optimizer"]
    empty = [rank for rank, names in held.items() if not names]
    replicates = sum(map(len, held.values())) == len(max(held.values(), key=len)) * (
        len(held) - len(empty)
    )
    is_new = owners and all(each.carrier != "optimizer" for each in found)
    return (
        [Missing("optimizer", owners[0], ["state"], empty)]
        if is_new and empty and replicates
        else []
    )


def _every(run: Run) -> Iterable[Piece]:
    return (piece for pieces in _pieces(run).values() for piece in pieces)


def _missing_flat(reference: Run, resumed: Run, carriers: set[str]) -> list[Missing]:
    """Flat shards have no known places, so only the sum over all elements can be compared."""

    def totals(run: Run) -> dict[tuple[str, str], set[object]]:
        sums: Counter[tuple[str, str]] = Counter()
        plain: dict[tuple[str, str], set[object]] = defaultdict(set)
        # What several ranks have alike is a copy, as the weights are under ZeRO 1 and 2.
        for piece in {piece for piece in _every(run) if piece.carrier in carriers}:
            if piece.unordered is None:
                plain[piece.carrier, piece.slot].add(piece.value)
            else:
                sums[piece.carrier, piece.slot] += piece.unordered
        return {**plain, **{key: {total % 2**64} for key, total in sums.items()}}

    now = totals(resumed)
    slots: dict[str, list[str]] = defaultdict(list)
    for (carrier, slot), right in totals(reference).items():
        if now.get((carrier, slot)) != right:
            slots[carrier].append(slot)
    owners = {piece.carrier: piece.owner for piece in _every(reference)}
    everyone = list(range(resumed.world_size))
    return [Missing(carrier, owners[carrier], names, everyone) for carrier, names in slots.items()]


def steps_of(run: Run) -> tuple[list[list[GlobalStep]], list[list[GlobalStep]]]:
    """For each update the steps of all ranks: before the sync point, and after it."""
    joined = list(map(list, zip(*run.by_rank(GlobalStep).values(), strict=False)))
    return joined[: len(run.early)], joined[len(run.early) :]


def _batch(steps: list[GlobalStep]) -> set[int]:
    return {row for step in steps for row in step.rows}


def compare_rows(reference: Run, resumed: Run) -> Rows:
    before, expected = steps_of(reference)
    pairs = list(zip(expected, steps_of(resumed)[1], strict=False))
    right, got = ([_batch(pair[side]) for pair in pairs] for side in (0, 1))
    owed, given = (Counter(row for batch in side for row in batch) for side in (right, got))
    earlier = set().union(*map(_batch, before))
    surplus = given - owed
    known = earlier | set().union(*map(_batch, expected))
    return Rows(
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
