"""What differs between the reference and the resume, in the order in which to try it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainmem.audit.runs import Run, fields_that_differ
from trainmem.script.protocol import BATCH_ORDER

Difference = dict[str, Any]

_FORMS = ("count", "array", "number", "collection", "text")
_CARRIERS = (
    *("wiring", "weights", "optimizer", "schedule", "scaler", "gradients", "buffers", "rng"),
    *("average", "other", "data"),
)


@dataclass(frozen=True)
class Suspects:
    by_name: dict[str, Difference]
    typed: list[str]  # state of a known carrier
    moving: list[str]  # the script's own variables that change as it trains
    remote: list[str]  # constants, and the insides of libraries
    batch: list[str]  # the batch in hand, if it differs
    order: list[str]  # the order of batches, if it differs

    def candidates(self, wrong_from_first_batch: bool) -> Iterator[list[str]]:
        """Ever larger sets, then small ones again: putting back a wrong variable can do harm."""
        typed, moving, order = self.typed, self.moving, self.order
        random = any(self.by_name[name]["carrier"] == "rng" for name in typed)
        if random or not wrong_from_first_batch:
            yield typed
        used = [name for name in moving if self.by_name[name]["used"]]
        yield typed + used[:8] + self.batch
        if order:
            yield typed + order
        yield typed + moving + self.batch + order
        if order:
            yield typed + [name for name in moving if self._is_count(name)] + order
        yield from ([*typed, name] for name in moving[:4])
        yield from ([name] for name in typed[:4])
        own = [name for name in self.remote if self.by_name[name]["own"]]
        yield typed + moving + own + self.batch
        yield typed + moving + self.remote + self.batch + order
        yield from ([*typed, name] for name in own[:4])

    def _is_count(self, name: str) -> bool:
        return bool(self.by_name[name]["form"] == "count")

    @property
    def lost(self) -> list[str]:
        """Without proof: state of a known carrier, and counters that are back at their start."""
        counts = [n for n in self.moving if self._is_count(n) and self.by_name[n]["reset"]]
        counts = [name for name in counts if self.by_name[name]["used"]]
        return self.typed + counts + (self.batch or self.order)


def gather(reference: Run, resumed: Run, repeat: Run, *, repeatable: bool) -> Suspects:
    differences = resumed.first("compared")["differences"]
    # Timers and unseeded generators differ between two training runs too, to no effect.
    noisy = {d["name"] for d in repeat.first("compared").get("differences", ()) if repeatable}
    cleared = [run.first("backward").get("cleared") for run in (reference, resumed)]
    stale = [  # left over from the last update, and dropped before the next
        each
        for each in differences
        if each["carrier"] == "gradients"
        and cleared[0]
        and (cleared[1] or each["resumed"] == "absent")
    ]
    kept = [
        difference
        for difference in differences
        if difference["name"] not in noisy and difference not in stale
    ]
    typed: list[str] = []
    moving: list[str] = []
    remote, batch = [], []
    for each in sorted(kept, key=_rank):
        # A shadow that is no average, such as a copy of the best weights, is a plain value.
        if each["carrier"] == "average" and not _is_average(each, reference):
            each["carrier"] = None
        if each["carrier"] == "data":
            batch.append(each["name"])
        elif each["constant"] or not (each["own"] or each["carrier"]):
            remote.append(each["name"])
        else:
            (typed if each["carrier"] else moving).append(each["name"])
    by_name = {each["name"]: each for each in kept}
    order = [BATCH_ORDER] if "batches" in fields_that_differ(reference, resumed) else []
    by_name[BATCH_ORDER] = _order(reference)
    return Suspects(by_name, typed, moving, remote, batch, order)


def _is_average(difference: Difference, reference: Run) -> bool:
    owner = difference["name"].partition(":")[2]
    return any(route.startswith((f"{owner}.", f"{owner}#")) for route in reference.averages)


def _rank(difference: Difference) -> tuple[Any, ...]:
    if difference["carrier"]:
        return (0, _CARRIERS.index(difference["carrier"]))
    doubts = (not difference["own"], not difference["used"], _FORMS.index(difference["form"]))
    return (1, *doubts, not difference["reset"])


def _order(reference: Run) -> Difference:
    return {
        "name": BATCH_ORDER,
        "carrier": "data",
        "path": reference.first("source").get("path") or "the model's inputs",
        "what": "the position and order of the batches",
        "example": "",
        "reference": "goes on where it was",
        "resumed": "gets other batches",
    }
