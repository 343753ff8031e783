"""What differs between the reference and the resume, in the order in which to try it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from trainmem.audit.running.runs import Run
from trainmem.script.events import Compared, FirstBackward, Kept
from trainmem.script.protocol import BATCH_ORDER, Suspect

_FORMS = ("count", "array", "number", "collection", "text")
_LIKELIEST_FIRST = (
    *("wiring", "weights", "optimizer", "schedule", "scaler", "gradients", "buffers", "rng"),
    *("average", "other", "data"),
)


@dataclass(frozen=True)
class Suspects:
    by_name: dict[str, Suspect]
    typed: list[str]  # state of a known carrier
    moving: list[str]  # the script's own variables that change as it trains
    remote: list[str]  # constants, and the insides of libraries
    batch: list[str]  # the batch in hand, if it differs
    order: list[str]  # the order of batches, if it differs

    def candidates(self, wrong_from_first_batch: bool) -> Iterator[list[str]]:
        """Ever larger sets, then small ones again: putting back a wrong variable can do harm."""
        typed, moving, order = self.typed, self.moving, self.order
        if self.generators or not wrong_from_first_batch:
            yield typed
        used = [name for name in moving if self.by_name[name].used]
        own = [name for name in self.remote if self.by_name[name].own]
        yield typed + used[:8] + self.batch
        # Fed batches repair all that lies upstream of them, so variables get their chance first.
        yield typed + moving + [name for name in own if self.by_name[name].used] + self.batch
        if order:
            yield typed + order
        yield typed + moving + self.batch + order
        if order:
            yield typed + [name for name in moving if self.by_name[name].form == "count"] + order
        yield from ([*typed, name] for name in moving[:4])
        yield from ([name] for name in typed[:4])
        yield typed + moving + own + self.batch
        yield typed + moving + self.remote + self.batch + order
        yield from ([*typed, name] for name in own[:4])

    @property
    def generators(self) -> list[str]:
        return [name for name in self.typed if self.by_name[name].carrier == "rng"]

    @property
    def restarted(self) -> list[str]:
        """Plain values that the script computes with, and that are back at their start."""
        found = (self.by_name[name] for name in self.moving)
        return [each.name for each in found if each.used and each.reset and each.form != "text"]

    @property
    def lost(self) -> list[str]:
        """The likely causes, where none is proved."""
        counts = [name for name in self.restarted if self.by_name[name].form == "count"]
        return self.typed + counts + (self.batch or self.order)


def gather(
    reference: Run, resumed: Run, *, idle: Collection[str], averages: list[str], order: bool
) -> Suspects:
    """`idle` names what differs between any two runs to no effect, such as a timer."""
    cleared = [all(each.cleared for each in run.all(FirstBackward)) for run in (reference, resumed)]
    by_name = {}
    for each in resumed.suspects(Compared).values():
        # Left over from the last update, and dropped before the next.
        stale = (
            each.carrier == "gradients" and cleared[0] and (cleared[1] or each.resumed == "absent")
        )
        if not stale and each.name not in idle:
            by_name[each.name] = each
    groups: dict[str, list[str]] = {"typed": [], "moving": [], "remote": [], "batch": []}
    for each in sorted(by_name.values(), key=_rank):
        # A copy of the weights that is no average, such as the best so far, is a plain value.
        if each.carrier == "average" and not _is_average(each, averages):
            each = by_name[each.name] = replace(each, carrier=None)
        if each.carrier == "data":
            group = "batch"
        elif each.constant or not (each.own or each.carrier):
            group = "remote"
        else:
            group = "typed" if each.carrier else "moving"
        groups[group].append(each.name)
    by_name[BATCH_ORDER] = _order(reference, resumed)
    return Suspects(by_name, **groups, order=[BATCH_ORDER] * order)


def _is_average(suspect: Suspect, averages: list[str]) -> bool:
    owner = suspect.name.partition(":")[2]
    return any(access_path.startswith((f"{owner}.", f"{owner}#")) for access_path in averages)


def _rank(suspect: Suspect) -> tuple[int, ...]:
    if suspect.carrier:
        return (0, _LIKELIEST_FIRST.index(suspect.carrier))
    return (1, not suspect.own, not suspect.used, _FORMS.index(suspect.form), not suspect.reset)


def _order(reference: Run, resumed: Run) -> Suspect:
    """Its ranks are those whose batches differ first."""
    pairs = zip(reference.updates, resumed.updates, strict=False)
    first = next(((a.batches, b.batches) for a, b in pairs if a.batches != b.batches), ("", ""))
    by_rank = zip(*(checksums.split("|") for checksums in first), strict=True)
    kept = reference.first(Kept)
    return Suspect(
        BATCH_ORDER,
        "data",
        (kept and kept.source) or "the model's inputs",
        "the position and order of the batches",
        "",
        "goes on where it was",
        "gets other batches",
        ranks=[rank for rank, (ours, theirs) in enumerate(by_rank) if ours != theirs],
    )
