"""Two records: the first step at which they part, and what parts first."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from trainmem.errors import InputError
from trainmem.records.log import Record, read_record
from trainmem.records.result import Diff, Difference
from trainmem.report.page import Finding
from trainmem.state.carriers import CARRIERS, WIRING

# Within one update, causes come before their effects.
_INPUTS = (WIRING, "data", "rng", "schedule")
_ORDER = (*_INPUTS, "scaler", "gradients", "optimizer", "buffers", "weights", "average", "other")
_QUESTION = "Do the two runs agree?"


def compare_records(a: Path, b: Path) -> Diff:
    records = read_record(a), read_record(b)
    ours, theirs = (record.steps for record in records)
    if not (common := sorted(ours.keys() & theirs.keys())):
        raise InputError(f"{a} and {b} have no step in common, so there is nothing to compare.")
    logged = [{name for row in r.rows for name in row["state"]} for r in records]
    # A generator that nothing draws from is unseeded in most scripts, and harmless.
    idle = {n for n in logged[0] if n.startswith("rng:") and not any(_moves(r, n) for r in records)}
    shared = (logged[0] & logged[1]) - idle
    names: list[str] = []
    for step in common:
        states = ours[step]["state"], theirs[step]["state"]
        if names := sorted(n for n in shared if states[0].get(n) != states[1].get(n)):
            break
    lost = [n for n in names if any(_lost_at_resume(record, step, n) for record in records)]
    names.sort(key=lambda name: (name not in lost, _ORDER.index(_carrier(name))))
    carrier = _singled_out(names, lost)
    notes = [
        f"{p} has {r.torn} line(s) cut short, left out."
        for p, r in zip((a, b), records, strict=True)
        if r.torn
    ]
    if lonely := sorted(logged[0] ^ logged[1]):
        notes.append(f"Only one record logs {', '.join(lonely)}, so that was not compared.")
    if ours.keys() != theirs.keys():
        notes.append(
            f"A has {_span(list(ours))} and B has {_span(list(theirs))}; "
            "only those in both were compared."
        )
    held = set(map(_carrier, logged[0] | logged[1]))
    return Diff(
        "records",
        str(a),
        str(b),
        _parted(step, names, carrier, bool(lost), step == common[0])
        if names
        else Finding(_QUESTION, f"Yes, in every checksum of {_span(common)}."),
        [Difference(*name.split(":", 1)) for name in names],  # type: ignore[arg-type]
        absent=[name for name in CARRIERS[:-1] if name not in held],
        first_step=step if names else None,
        carrier=carrier,
        settings=_settings(records, ours[step], theirs[step]),
        notes=notes,
    )


def _carrier(name: str) -> str:
    carrier = name.partition(":")[0]
    return carrier if carrier in _ORDER else "other"


def _span(steps: list[int]) -> str:
    return f"{len(steps)} steps ({steps[0]} to {steps[-1]})"


def _moves(record: Record, name: str) -> bool:
    pairs = (pair for pair in pairwise(record.rows) if pair[0]["start"] == pair[1]["start"])
    return any(before["state"].get(name) != after["state"].get(name) for before, after in pairs)


def _lost_at_resume(record: Record, step: int, name: str) -> bool:
    """Did a process begin at this step with another value than the step before had left?"""
    steps = record.steps
    earlier = steps.get(step - 1)
    if earlier is None or earlier["start"] == steps[step]["start"]:
        return False
    before = record.starts.get(steps[step]["start"], {}).get("before", {})
    return name in before and before[name] != earlier["state"].get(name)


def _singled_out(names: list[str], lost: list[str]) -> str | None:
    carriers = list(dict.fromkeys(map(_carrier, names)))
    clear = lost or len(carriers) == 1 or (carriers and carriers[0] in _INPUTS)
    return carriers[0] if clear else None


def _parted(step: int, names: list[str], carrier: str | None, lost: bool, first: bool) -> Finding:
    listed = ", ".join("{} ({})".format(*name.split(":", 1)) for name in names)
    sentences = [f"At that step they differ in {listed}."]
    if lost:
        sentences.append(f"One run resumed there, and its load did not restore the {carrier}.")
    elif carrier is None:
        sentences.append("These part together, so the record cannot tell which led.")
    if first:
        sentences.append("It is the first step that both hold, so they may have parted earlier.")
    where = f", first in {carrier}" if carrier else ""
    return Finding(_QUESTION, f"No: they part at step {step}{where}.", " ".join(sentences))


def _settings(records: tuple[Record, Record], *rows: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of the processes that wrote these two rows."""
    ours, theirs = (
        {**record.starts.get(row["start"], {}).get("settings", {}), "lr": row.get("lr")}
        for record, row in zip(records, rows, strict=True)
    )
    names = (name for name in {**ours, **theirs} if repr(ours.get(name)) != repr(theirs.get(name)))
    return [{"setting": name, "A": ours.get(name), "B": theirs.get(name)} for name in names]
