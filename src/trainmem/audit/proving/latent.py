"""State that differs after the load, though the compared updates agree. Will it act later?

People compare a few updates of a long job, so a yes has to hold beyond them.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from trainmem.audit.outcome import AuditEvidence, Culprit
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.launch.events import Compared, Drew, Forecast, Settled
from trainmem.launch.runs import Run
from trainmem.launch.suspect import BATCH_ORDER, Suspect
from trainmem.report.text import first_few
from trainmem.state.carriers import TABLE, WIRING
from trainmem.state.decision import Evidence
from trainmem.state.divergence import SCHEDULE, average_path, carrier_of
from trainmem.state.fingerprint import Standing

log = logging.getLogger(__name__)


class Schedules:
    """What running the schedulers ahead has shown, in a reference and its plain resume."""

    def __init__(self, reference: Run, resumed: Run) -> None:
        right = {forecast.path: forecast for forecast in reference.all(Forecast)}
        pairs = [(right[f.path], f) for f in resumed.all(Forecast) if f.path in right]
        rates = [update.state[SCHEDULE] for update in reference.updates]
        if rates != [update.state[SCHEDULE] for update in resumed.updates]:
            pairs = []  # they set out from different rates
        self.differing = [a.path for a, b in pairs if a.rates != b.rates]
        # At another position it gives the same changing rates, as an exponential decay does.
        self.equivalent = [
            a.path
            for a, b in pairs
            if a.rates == b.rates and a.position != b.position and (a.varies or len(set(rates)) > 1)
        ]


def settled(
    reference: Run, run: Run, schedules: Schedules, repaired: Collection[str] | None = None
) -> dict[Standing, list[Suspect]]:
    """All that differs after the load in `run`, which agrees with the reference, by standing.

    `repaired` names the suspects that had to be put back for that, if any were.
    """
    by_standing: dict[Standing, list[Suspect]] = {"lost": [], "open": [], "harmless": []}
    for suspect in run.suspects(Compared).values():
        standing = _standing(suspect, reference, run, schedules)
        log.debug(
            "%s has not acted, and is %s. It reaches %s.", suspect.path, standing, suspect.reach
        )
        if not _follows_from(suspect, repaired or ()):
            by_standing[standing].append(suspect)
    # The forecast is that of the plain resume, so it says nothing of one with repairs.
    if not by_standing["lost"] and repaired is None:
        by_standing["lost"] = list(map(_schedule_that_parts, schedules.differing))
    return by_standing


def check_latent(
    by_standing: dict[Standing, list[Suspect]], plain_resume: Run, around: Circumstances
) -> list[AuditEvidence]:
    searched = plain_resume.suspects(Compared)  # only that run has looked in the checkpoint
    lost: list[Culprit] = []
    in_doubt: list[Culprit] = []
    for suspect in _outermost(by_standing["lost"] + by_standing["open"]):
        culprits = lost if suspect in by_standing["lost"] else in_doubt
        suspect = replace(suspect, lost=searched.get(suspect.name, suspect).lost)
        carrier = suspect.carrier
        if carrier is None and suspect.reach and suspect.reach.sink == "schedule":
            carrier = "schedule"
        culprits.append(culprit_of(suspect, around, carrier, latent=True))
    evidence = [Evidence("no", culprits=lost)] if by_standing["lost"] else []
    if not in_doubt:
        return evidence
    paths = first_few((culprit.path for culprit in in_doubt), 3)
    reason = (
        f"The compared updates agree, but the load does not restore {paths}, which training "
        "reads later. Save and restore it, or set it anew before it is read."
    )
    return [*evidence, Evidence("unknown", reason, in_doubt)]


def _follows_from(suspect: Suspect, repaired: Collection[str]) -> bool:
    """With the batches fed, whatever chose them still differs, and is the same fault."""
    if suspect.name in repaired:
        return True
    if BATCH_ORDER not in repaired:
        return False
    if suspect.carrier is not None:
        return suspect.carrier == "rng"
    return not (suspect.reach and suspect.reach.sink in ("save", "schedule"))


def _outermost(suspects: list[Suspect]) -> list[Suspect]:
    """An object and a part of it are one cause."""
    owners = tuple(f"{suspect.owner}." for suspect in suspects if suspect.carrier)
    return [suspect for suspect in suspects if not suspect.owner.startswith(owners)]


def _schedule_that_parts(path: str) -> Suspect:
    what = "the rates that it gives when it is run ahead"
    return Suspect(f"schedule:{path}", "schedule", path, what, "", "some rates", "other rates")


def _standing(suspect: Suspect, reference: Run, run: Run, schedules: Schedules) -> Standing:
    """Settle what the comparison has said, by the flow, the forecast and the updates that agree."""
    # If another order had put state on other parameters, that state would be a suspect too.
    if suspect.standing == "harmless" or suspect.link == "order":
        return "harmless"
    if suspect.carrier is None:
        return _of_a_plain_value(suspect, schedules)
    carrier = TABLE[suspect.carrier]
    if suspect.carrier == "rng":
        # If the first update drew from it to no effect, it only stands in for rounding.
        drawn = any(suspect.owner in event.generators for event in run.all(Drew))
        is_harmless = suspect.reach is None or drawn
    elif carrier.in_optimizer:
        is_equivalent = any(suspect.owner.startswith(path) for path in schedules.equivalent)
        parts = (f"{suspect.owner}:{part}" for part in suspect.parts)
        is_harmless = is_equivalent or all(_has_settled(part, reference, run) for part in parts)
    elif carrier.in_model:
        moves = any(average_path(name) == suspect.owner for name in reference.averages)
        is_unread = suspect.overwritten or (suspect.is_variable and not moves)
        # Such as the model in a wrapper, beside the copy that its trainer has made.
        is_left_over = suspect.idle and suspect.standing == "open" and not moves
        is_scratch = _is_filled_in_each_update(suspect.owner, reference, run)
        is_harmless = is_left_over or is_scratch or (suspect.reach is None and is_unread)
    elif suspect.link == "requires_grad":
        is_harmless = suspect.idle
    else:
        # A batch, a gradient or a mode acts in the very next update, or never.
        is_harmless = not (carrier.is_saved or suspect.carrier == WIRING)
    return "harmless" if is_harmless else "lost"


def _of_a_plain_value(suspect: Suspect, schedules: Schedules) -> Standing:
    if suspect.reach is None:
        return "harmless"
    if suspect.reach.sink == "schedule":
        return "harmless" if schedules.equivalent and not schedules.differing else "lost"
    # A score decides which weights are kept. A counter may only move the saves about.
    return "lost" if suspect.reach.sink == "save" and suspect.form != "count" else "open"


def _is_filled_in_each_update(copy: str, reference: Run, run: Run) -> bool:
    """Is this copy of the weights new after every update, and right from the first, as SAM's is?"""

    def checksums(of: Run) -> list[list[str]]:
        return [
            [value for name, value in update.state.items() if name in names]
            for update in of.updates
        ]

    first = reference.updates[0].state
    names = [name for name in first if carrier_of(name) == "average" and average_path(name) == copy]
    right = checksums(reference)
    is_always_new = all(before != after for before, after in pairwise(right))
    return len(right) > 1 and is_always_new and checksums(run)[:1] == right[:1]


def _has_settled(part: str, reference: Run, run: Run) -> bool:
    """Did an optimizer's steps make this part of it equal to the reference's, on every rank?"""

    def on_rank(right: list[Settled], resumed: list[Settled]) -> bool:
        pairs = (
            (a.parts.get(part), b.parts.get(part)) for a, b in zip(right, resumed, strict=False)
        )
        return any(first is not None and first == second for first, second in pairs)

    by_rank = run.by_rank(Settled)
    ranks = reference.by_rank(Settled).items()
    return bool(ranks) and all(on_rank(events, by_rank.get(rank, [])) for rank, events in ranks)
