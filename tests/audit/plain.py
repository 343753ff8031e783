"""Runs and results as plain data, for tests that need no process."""

from trainmem.audit.outcome import Culprit
from trainmem.audit.result import AuditResult
from trainmem.launch.events import Compared, Joined, Synced, Update
from trainmem.launch.runs import Run
from trainmem.launch.suspect import Suspect
from trainmem.observe.places import SavePoint
from trainmem.state.divergence import BATCH, BUFFERS, RNG, SCHEDULE, SKIPPED, WEIGHTS

SAVED_AFTER = 10


def run(*events, weights="abc", rates="111", suspects=(), ranks=1, ended=False):
    """One update for each letter of `weights`. An event may be a pair of a rank and an event."""
    result = Run("folder", status=0 if ended else None)
    for rank in range(ranks):
        result.add(rank, Joined(rank, ranks, "host", 0))
    for rank in range(ranks):
        result.add(rank, Synced(SavePoint(SAVED_AFTER, 0), ["last.pt"], None, [], []))
        result.add(rank, Compared(list(suspects)))
        for number, (weight, rate) in enumerate(zip(weights, rates, strict=True), SAVED_AFTER + 1):
            checksums = dict.fromkeys((BATCH, BUFFERS, RNG, SKIPPED), "")
            checksums |= {WEIGHTS: weight, SCHEDULE: rate}
            result.add(rank, Update(number, 0, [], checksums, {"loss": 1}, synced=True))
    for event in events:
        rank, event = event if isinstance(event, tuple) else (0, event)
        result.add(rank, event)
    return result


def suspect(carrier, owner="it", **fields):
    """With no carrier it is a plain variable."""
    fields.setdefault("is_variable", carrier is None)
    return Suspect(f"{carrier or 'other'}:{owner}", carrier, owner, "", "", "1", "0", **fields)


def culprit(carrier, **fields):
    fields.setdefault("confirmed", not fields.get("latent"))
    return Culprit(carrier, "it", what="", example="", reference="1", resumed="0", **fields)


def result(*evidence, verdict="exact", **fields):
    return AuditResult(verdict, SAVED_AFTER, ["last.pt"], 3, evidence=list(evidence), **fields)
