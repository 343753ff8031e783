"""A resume as it stands before any repair, and how its suspects are presented to the user."""

from collections.abc import Collection
from dataclasses import dataclass

from trainmem.audit.alignment import Aligned
from trainmem.audit.judging.divergence import Judge, is_outcome
from trainmem.audit.outcome import Culprit
from trainmem.audit.proving.suspects import Suspects, gather
from trainmem.audit.wording.advice import Circumstances, culprit_of
from trainmem.launch.runs import Run
from trainmem.launch.suspect import Suspect


@dataclass(frozen=True)
class Case:
    aligned: Aligned
    judge: Judge
    resumed: Run  # with nothing put back
    suspects: Suspects
    always: tuple[str, ...] = ()  # put back in every trial, and never blamed

    @property
    def circumstances(self) -> Circumstances:
        return self.aligned.circumstances(self.resumed)

    def culprit(self, suspect: Suspect, carrier: str, *, confirmed: bool) -> Culprit:
        if carrier == "rng" and not suspect.carrier and suspect.form not in ("number", "text"):
            carrier = "other"  # It is no seed: it only changes how much is drawn.
        return culprit_of(suspect, self.circumstances, carrier, confirmed=confirmed)

    def carrier_changed(self, without: Run, repaired: Run | None = None) -> str:
        """A plain value has no carrier of its own, so it takes the first one that it changes.

        `without` is a run that lacks only this value, and `repaired` one that lacks nothing.
        """
        differs_anyway = self.judge.carriers(repaired) if repaired else ["rng"]
        for carrier in self.judge.carriers(without):
            if is_outcome(carrier) or carrier not in differs_anyway:
                # Everything changes the weights in the end, so that says nothing of the value.
                return "other" if carrier == "weights" else carrier
        return "other"

    def unconfirmed(self) -> list[Culprit]:
        """The likely causes, for when no repair has proved one."""
        likely = [self.suspects.by_name[name] for name in self.suspects.likely]
        # Which counter does what is unknown, unless there is nothing else to blame.
        alone = sum(not suspect.carrier for suspect in likely) == 1 and not self.suspects.typed
        plain = self.carrier_changed(self.resumed) if alone else "other"
        return [self.culprit(s, s.carrier or plain, confirmed=False) for s in likely]


def open_case(
    aligned: Aligned, judge: Judge, resumed: Run, idle: Collection[str], averages: list[str]
) -> Case:
    """`idle` names what differs between any two runs, and `averages` the copies that move."""
    order = "data" in judge.carriers(resumed)
    suspects = gather(aligned.reference, resumed, idle=idle, averages=averages, order=order)
    return Case(aligned, judge, resumed, suspects)
