"""State that differs after the load, though the compared updates agree. Will it act later?

People compare a few updates of a long job, so a yes has to hold beyond them.
"""

import logging

from trainmem.launch.events import Compared, Drew, Forecast, Settled
from trainmem.launch.runs import Run
from trainmem.launch.suspect import Suspect
from trainmem.state.carriers import TABLE, WIRING
from trainmem.state.divergence import SCHEDULE, average_path
from trainmem.state.fingerprint import Standing

log = logging.getLogger(__name__)


class Schedules:
    """What running the schedulers ahead has shown, in a reference and its plain resume."""

    def __init__(self, reference: Run, resumed: Run) -> None:
        right = {forecast.path: forecast for forecast in reference.all(Forecast)}
        pairs = [(right[f.path], f) for f in resumed.all(Forecast) if f.path in right]
        rates = [update.checksums[SCHEDULE] for update in reference.updates]
        if rates != [update.checksums[SCHEDULE] for update in resumed.updates]:
            pairs = []  # they set out from different rates
        self.differing = [a.path for a, b in pairs if a.rates != b.rates]
        # At another position it gives the same changing rates, as an exponential decay does.
        self.equivalent = [
            a.path
            for a, b in pairs
            if a.rates == b.rates and a.position != b.position and (a.varies or len(set(rates)) > 1)
        ]


def standings(reference: Run, run: Run, schedules: Schedules) -> list[tuple[Suspect, Standing]]:
    """Of all that differs after the load in `run`, which agrees with the reference."""
    judged = [
        (suspect, _standing(suspect, reference, run, schedules))
        for suspect in run.suspects(Compared).values()
    ]
    for suspect, standing in judged:
        log.debug(
            "%s has not acted, and is %s. It reaches %s.", suspect.path, standing, suspect.reach
        )
    return judged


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
        is_harmless = suspect.reach is None and is_unread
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
