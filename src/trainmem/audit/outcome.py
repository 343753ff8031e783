"""What an audit found, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from trainmem.audit.advice import Circumstances, explanation, fix_for
from trainmem.script.protocol import Suspect

EXIT_STATUS = {"exact": 0, "diverged": 1, "nondeterministic": 3}
NOISE = "noise"  # beside the carriers, what --allow takes


@dataclass(frozen=True)
class Culprit:
    carrier: str
    path: str  # in the script's own names
    confirmed: bool
    what: str
    example: str  # the one value that `reference` and `resumed` show
    reference: str
    resumed: str
    when: str = "resume"  # or "save", or "second resume"
    fix: str = ""
    stage: str | None = None  # "not saved", "saved wrong" or "not loaded"
    explanation: str = ""  # of the stage
    saved_at: str | None = None  # a file and a line
    loaded_at: str | None = None
    ranks: list[int] = field(default_factory=list)  # where it differs
    effect: str | None = None  # "harmful", "harmless", "repeats data" or "unclear"
    impact: dict[str, Any] | None = None  # the figures behind the effect

    @classmethod
    def of(
        cls, suspect: Suspect, carrier: str, confirmed: bool, when: str = "resume", **known: Any
    ) -> "Culprit":
        lost, around = suspect.lost, Circumstances(**known)
        return cls(
            carrier,
            suspect.path,
            confirmed,
            suspect.what,
            suspect.example,
            suspect.reference,
            suspect.resumed,
            when,
            fix=fix_for(suspect, carrier, when, around),
            stage=lost.stage if lost else None,
            explanation=explanation(lost, around) if lost else "",
            saved_at=around.saved_at,
            loaded_at=(lost.loaded_at if lost else None) or around.read_at,
            ranks=suspect.ranks,
        )


@dataclass(frozen=True)
class Damage:
    """Distances between the resumed run and the reference. None stands for not measured."""

    curve: list[dict[str, Any]] = field(default_factory=list)  # update, weights, predictions
    ordinary: dict[str, float | None] = field(default_factory=dict)  # of one update
    metric: str = ""  # of the predictions

    @property
    def weights(self) -> float | None:
        """The L2 distance at the last update measured."""
        return self.curve[-1]["weights"] if self.curve else None

    @property
    def predictions(self) -> float | None:
        return self.curve[-1]["predictions"] if self.curve else None

    @property
    def in_updates(self) -> float | None:
        """`weights`, over the distance that one ordinary update covers."""
        one = self.ordinary.get("weights")
        return self.weights / one if one and self.weights is not None else None


@dataclass(frozen=True, repr=False)
class Outcome:
    verdict: str  # "exact", "diverged" or "nondeterministic"
    saved_after: int  # the update that the audited checkpoint follows
    files: list[str]  # those that the resume read
    compared: int  # updates
    skipped: int = 0  # of them, by a scaler
    first_step: int | None = None
    differs: tuple[str, ...] = ()  # what differs at that update
    when: str = "resume"
    culprits: list[Culprit] = field(default_factory=list)
    without_effect: list[Culprit] = field(default_factory=list)
    damage: Damage | None = None
    trials: list[dict[str, Any]] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    restored: str = "yes"  # or "no", or "unknown"
    reason: str = ""  # why it is unknown, or why the bits differ though all was restored
    lost_at: int | None = None  # the first update that differs by more than rounding
    noise: dict[str, Any] | None = None  # the largest relative gaps between two resumes
    world_size: int = 1
    loss: dict[str, list[Any]] | None = None  # update, reference, resumed
    allow: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Is the resume exact, or is all that it lacks allowed?"""
        if self.verdict == "exact":
            return True
        noisy = self.verdict == "nondeterministic" or self.restored == "yes"
        if self.restored == "unknown" or (noisy and NOISE not in self.allow):
            return False
        allowed = [each.confirmed and each.carrier in self.allow for each in self.culprits]
        return all(allowed) and (bool(allowed) or self.restored == "yes") and self.when != "save"

    @property
    def exit_status(self) -> int:
        return 0 if self.passed else EXIT_STATUS[self.verdict]
