"""Proof by repair: resume again with suspects put back, and see whether the runs agree."""

from dataclasses import dataclass, field
from typing import Any

from trainmem.audit.alignment import Aligned
from trainmem.audit.result import Culprit
from trainmem.audit.runs import OBSERVED, Run, fields_that_differ, parting, rows_part
from trainmem.audit.search import Outcome, Search
from trainmem.audit.suspects import Difference, Suspects
from trainmem.script.protocol import BATCH_ORDER

_CARRIER_OF = {
    "batches": "data",
    "rng": "rng",
    "schedule": "schedule",
    "skipped": "scaler",
    "buffers": "buffers",
    "averages": "average",
}


@dataclass
class Proof:
    aligned: Aligned
    suspects: Suspects
    resumed: Run
    repeat: Run
    join: list[Any] | None
    runs: dict[frozenset[str], Run] = field(default_factory=dict)
    trials: list[dict[str, Any]] = field(default_factory=list)

    def culprits(self) -> list[Culprit]:
        reference = self.aligned.reference
        first = parting(reference, self.resumed)
        at_once = first is not None and first.index == 0 and "batches" in first.what
        least = Search(self._attempt).least(self.suspects.candidates(at_once))
        if least is None:
            return unconfirmed(self.suspects, reference, self.resumed)
        repaired = self.runs[frozenset(least)]
        # The values where they were put back, which is before the loop has moved them on.
        seen = {d["name"]: d for e in repaired.events["repaired"][:1] for d in e["differences"]}
        found = []
        for name in least:
            difference = self.suspects.by_name[name]
            without = self.runs.get(frozenset(least) - {name}, self.resumed)
            carrier = difference["carrier"] or _first_changed(reference, without, repaired)
            found.append(culprit(seen.get(name, difference), carrier, confirmed=True))
        return found

    def _attempt(self, names: tuple[str, ...]) -> Outcome:
        reference = self.aligned.reference
        paths = [self.suspects.by_name[name]["path"] for name in names]
        run = self.aligned.resume(
            f"resuming with {', '.join(paths[:4])}{', ...' * (len(paths) > 4)} put back",
            lambda run: rows_part(reference.rows, run.rows, reference.averages) is not None,
            repair=list(names),
            repeat=self.repeat.folder,
            join=self.join,
        )
        parts = parting(reference, run)
        changed = {BATCH_ORDER} & set(names)
        for event in run.events["repaired"]:
            changed.update(event.get("others", ()), (d["name"] for d in event["differences"]))
        # Fed batches cannot end a loop of the script's own where the reference's ended.
        fed_on = parts is not None and parts.what == ("longer",) and BATCH_ORDER in names
        agrees = (parts is None or fed_on) and not run.failed
        self.runs[frozenset(names)] = self.runs[frozenset(changed)] = run
        self.runs.pop(frozenset(), None)
        self.trials.append({"repaired": paths, "agrees": agrees})
        return Outcome(agrees, frozenset(changed))


def _first_changed(reference: Run, without: Run, repaired: Run | None) -> str:
    """A plain value takes the carrier that it first changes."""
    anyway = fields_that_differ(reference, repaired) if repaired else ["rng"]
    changed = [
        f for f in fields_that_differ(reference, without) if f in OBSERVED or f not in anyway
    ]
    return _CARRIER_OF.get(changed[0], "other") if changed else "other"


def unconfirmed(suspects: Suspects, reference: Run, resumed: Run) -> list[Culprit]:
    lost = [suspects.by_name[name] for name in suspects.lost]
    # Which counter does what is unknown, unless there is nothing else to blame.
    counts = [each for each in lost if not each["carrier"]]
    alone = len(counts) == 1 and not suspects.typed
    plain = _first_changed(reference, resumed, None) if alone else "other"
    return [culprit(each, each["carrier"] or plain, confirmed=False) for each in lost]


def culprit(
    difference: Difference, carrier: str, *, confirmed: bool, when: str = "resume"
) -> Culprit:
    texts = (difference[name] for name in ("what", "example", "reference", "resumed"))
    return Culprit(carrier, difference["path"], confirmed, *texts, when=when)  # type: ignore[misc]
