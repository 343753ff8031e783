"""What differs between the reference and the resume, in the order in which to try it."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from trainmem.audit.judging.divergence import is_stale_gradient
from trainmem.audit.judging.rows import change_of_rows
from trainmem.launch.events import Compared, Kept
from trainmem.launch.runs import BETWEEN_RANKS, Run
from trainmem.launch.suspect import BATCH_IN_HAND, BATCH_ORDER, PREPARED_DIFFERENTLY, Form, Suspect
from trainmem.report.text import first_few
from trainmem.state.carriers import TABLE
from trainmem.state.divergence import average_path

log = logging.getLogger(__name__)
# Each trial is a run, so these bound the time of a search that finds nothing.
_FIRST_VARIABLES = 8  # a cause among so few is singled out in about three more runs
_TRIED_ALONE = 4


@dataclass(frozen=True)
class Suspects:
    by_name: dict[str, Suspect]
    typed: list[str]  # state of a known carrier
    moving: list[str]  # the script's own variables that change as it trains
    remote: list[str]  # constants, and the insides of libraries
    batch: list[str]  # the batch in hand, if it differs
    order: list[str]  # the order of batches, if it differs

    def candidates(self, wrong_from_first_batch: bool) -> Iterator[list[str]]:
        """The sets to put back, until one makes the runs agree."""
        # Of all typed state, only a generator can choose a batch.
        if self.generators or not wrong_from_first_batch:
            yield self.typed
        yield from self._with_variables()
        yield from self._with_fed_batches()
        yield from self._one_at_a_time()
        yield from self._with_remote_values()

    def _with_variables(self) -> Iterator[list[str]]:
        """Those that the script computes with are the usual cause, so they come first."""
        used = [name for name in self.moving + self._users_constants if self.by_name[name].reach]
        yield self.typed + used[:_FIRST_VARIABLES] + self.batch
        yield list(dict.fromkeys(self.typed + self.moving + used + self.batch))

    def _with_fed_batches(self) -> Iterator[list[str]]:
        """Feeding repairs all that lies upstream of the batches, so it would hide a variable."""
        if self.order:
            yield self.typed + self.order
            yield self.typed + self.moving + self.batch + self.order
            counters = [name for name in self.moving if self.by_name[name].form == "count"]
            yield self.typed + counters + self.order

    def _one_at_a_time(self) -> Iterator[list[str]]:
        """Putting back a value that rightly differs, such as `start_step`, spoils a large set."""
        yield self.typed + self.moving + self.batch + self.order
        yield from ([*self.typed, name] for name in self.moving[:_TRIED_ALONE])
        yield from ([name] for name in self.typed[:_TRIED_ALONE])

    def _with_remote_values(self) -> Iterator[list[str]]:
        """Constants most often differ on purpose, as a flag that says to resume does."""
        in_libraries = [name for name in self.remote if not self.by_name[name].constant]
        yield self.typed + self.moving + in_libraries + self.batch
        yield self.typed + self.moving + self._users_constants + self.batch
        yield self.typed + self.moving + self.remote + self.batch + self.order
        yield from ([*self.typed, name] for name in self._users_constants[:_TRIED_ALONE])

    @property
    def _users_constants(self) -> list[str]:
        return [name for name in self.remote if self.by_name[name].users]

    @property
    def generators(self) -> list[str]:
        return [name for name in self.typed if self.by_name[name].carrier == "rng"]

    @property
    def restarted(self) -> list[str]:
        """Plain values that the script computes with, and that are back at their start."""
        moving = (self.by_name[name] for name in self.moving)
        return [s.name for s in moving if s.reach and s.reset and s.form != "text"]

    @property
    def likely(self) -> list[str]:
        """The likely causes, where none is proved."""
        counts = [name for name in self.restarted if self.by_name[name].form == "count"]
        return self.typed + counts + (self.batch or self.order)

    def with_more(self, suspects: list[Suspect]) -> "Suspects":
        by_name = self.by_name | {suspect.name: suspect for suspect in suspects}
        return replace(self, by_name=by_name, moving=[*self.moving, *(s.name for s in suspects)])

    def paths(self, names: Collection[str]) -> list[str]:
        return [self.by_name[name].path for name in names]

    def listed(self, names: Collection[str]) -> str:
        return first_few(self.paths(names), 4)


def gather(
    reference: Run, resumed: Run, *, idle: Collection[str], averages: list[str], order: bool
) -> Suspects:
    """`idle` names what differs between any two runs to no effect, such as a timer.

    `order` says that the resume got other batches.
    """
    kept = []
    for suspect in resumed.suspects(Compared).values():
        if suspect.name in idle:
            log.debug("%s differs between any two runs, so it is no suspect.", suspect.path)
        elif is_stale_gradient(suspect, reference, resumed):
            log.debug("%s is cleared before it is read, so it is no suspect.", suspect.path)
        else:
            kept.append(suspect)
    by_name = {}
    groups: dict[str, list[str]] = {"typed": [], "moving": [], "remote": [], "batch": []}
    for suspect in sorted(kept, key=_likeliest_first):
        # A copy of the weights that is no average, such as the best so far, is a plain value.
        if suspect.carrier == "average" and not _is_average(suspect, averages):
            suspect = replace(suspect, carrier=None)
        by_name[suspect.name] = suspect
        groups[_group_of(suspect)].append(suspect.name)
        log.debug("Suspect (%s): %s", _group_of(suspect), suspect)
    by_name[BATCH_ORDER] = _order(reference, resumed)
    return Suspects(by_name, **groups, order=[BATCH_ORDER] if order else [])


def _is_average(suspect: Suspect, averages: list[str]) -> bool:
    return any(f"{average_path(name)}.".startswith(f"{suspect.owner}.") for name in averages)


def _group_of(suspect: Suspect) -> str:
    if suspect.carrier == "data":
        return "batch"
    if suspect.constant or not (suspect.users or suspect.carrier):
        return "remote"
    return "typed" if suspect.carrier else "moving"


def _likeliest_first(suspect: Suspect) -> tuple[int, ...]:
    if suspect.carrier:
        return (0, TABLE[suspect.carrier].trial_place)
    form = get_args(Form).index(suspect.form)
    return (1, not suspect.users, not suspect.reach, form, not suspect.reset)


def _order(reference: Run, resumed: Run) -> Suspect:
    """Its ranks are those whose batches differ first."""
    pairs = zip(reference.updates, resumed.updates, strict=False)
    first = next(((a.batches, b.batches) for a, b in pairs if a.batches != b.batches), ("", ""))
    by_rank = zip(*(checksums.split(BETWEEN_RANKS) for checksums in first), strict=True)
    ranks = [rank for rank, (right, drawn) in enumerate(by_rank) if right != drawn]
    batch = resumed.suspects(Compared).get(BATCH_IN_HAND)
    change = change_of_rows(reference, resumed)
    rows = change.rows if change else "unclear"
    if batch and batch.same_rows and rows != "other":
        return replace(batch, name=BATCH_ORDER, what=PREPARED_DIFFERENTLY, lost=None, ranks=ranks)
    kept = reference.first(Kept)
    source = (kept and kept.source) or "the model's inputs"
    if rows == "prepared differently":
        values = ("some inputs", "other inputs")
        return Suspect(BATCH_ORDER, "data", source, PREPARED_DIFFERENTLY, "", *values, ranks=ranks)
    return Suspect(
        BATCH_ORDER,
        "data",
        source,
        "the position and order of the batches",
        "",
        "goes on where it was",
        "gets other batches",
        ranks=ranks,
    )
