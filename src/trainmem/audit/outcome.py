"""What an audit found, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from trainmem.keeping.choice import KEEPABLE, parse_kept, paths_in
from trainmem.launch.suspect import Stage
from trainmem.report.page import Excerpt
from trainmem.state.allowing import NOISE, allows_loss, allows_path
from trainmem.state.decision import Evidence, Restored, decide
from trainmem.state.repeats import RowChange
from trainmem.stats.effect import Effect

Verdict = Literal["exact", "diverged", "nondeterministic"]
When = Literal["resume", "save", "second resume"]
CrashOutcome = Literal["old", "new", "cannot start", "starts over", "mixed"]


class TrialRow(TypedDict):
    repaired: list[str]
    agrees: bool


@dataclass(frozen=True)
class Culprit:
    carrier: str
    path: str  # in the script's own names
    confirmed: bool
    what: str
    example: str  # the one value that `reference` and `resumed` show
    reference: str
    resumed: str
    when: When = "resume"
    fix: str = ""
    stage: Stage | None = None
    explanation: str = ""  # of the stage
    saved_at: str | None = None  # a file and a line
    loaded_at: str | None = None
    ranks: list[int] = field(default_factory=list)  # where it differs
    effect: Effect | None = None
    impact: dict[str, Any] | None = None  # the figures behind the effect
    latent: bool = False  # it has not acted in the compared updates, so no repair can confirm it
    outlook: str = ""  # where it would act
    wrong_checkpoint: bool = False  # `path` is a file that the resume picks over a newer one
    saved_in: str | None = None  # the library's own line, where `saved_at` only calls it
    loaded_in: str | None = None
    seen: bool = False  # on another layout: the comparison itself shows it, with no repair
    shuffles: bool = False  # it is a generator that the sampler of the training data holds
    keep: str = ""  # the carrier or the path by which --keep would put it back
    excerpts: tuple[Excerpt, ...] = field(default=(), compare=False, repr=False)  # not in the JSON

    @property
    def is_certain(self) -> bool:
        return self.confirmed or self.latent or self.seen


AuditEvidence = Evidence[Culprit]


@dataclass(frozen=True)
class Resize:
    """Each list has the figure in training, and then that in the resume."""

    ranks: list[int]
    passes: list[int]  # on each rank, in one update
    global_batch: list[int]  # distinct rows
    repeated: int | None  # rows; None if the two runs' rows cannot be matched
    skipped: int | None
    first_update_gap: float | None  # as a part of its length


@dataclass(frozen=True)
class CrashPoint:
    at: str  # a file and a line
    outcome: CrashOutcome
    during: str


@dataclass(frozen=True)
class Crash:
    safe: Restored
    points: list[CrashPoint]
    reason: str = ""  # why it is unknown, or that the points are a sample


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
class AuditData:
    """The answer is no field: checks add their evidence, and `decide` alone draws it from that."""

    verdict: Verdict | None  # None if no update could be compared
    saved_after: int  # the update that the audited checkpoint follows
    files: list[str]  # those that the resume read
    compared: int  # updates
    skipped: int = 0  # of them, by a scaler
    first_step: int | None = None
    differs: tuple[str, ...] = ()  # what differs at that update
    when: When = "resume"
    evidence: list[AuditEvidence] = field(default_factory=list)  # what each check has shown
    without_effect: list[Culprit] = field(default_factory=list)
    damage: Damage | None = None
    trials: list[TrialRow] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    lost_at: int | None = None  # the first update that differs by more than rounding
    noise: dict[str, Any] | None = None  # the largest relative gaps between two resumes
    world_size: int = 1
    loss: dict[str, list[Any]] | None = None  # update, reference, resumed
    allow: tuple[str, ...] = ()
    resize: Resize | None = None
    crash: Crash | None = None
    rows: RowChange | None = None  # what the resume's batches are, beside the uninterrupted run's
    budget_ended: bool = False  # before all that was asked for was known

    @property
    def restored(self) -> Restored:
        return decide(self.evidence).restored

    @property
    def reason(self) -> str:
        """Why it is unknown, or why the bits differ though all was restored."""
        return decide(self.evidence).reason

    @property
    def culprits(self) -> list[Culprit]:
        return list(decide(self.evidence).culprits)

    @property
    def is_noisy(self) -> bool:
        """Do the bits differ for another reason than lost state?"""
        if self.resize:  # its sums are taken in another order, as the user knows
            return False
        rounds_otherwise = self.verdict == "diverged" and self.lost_at is None
        return self.verdict == "nondeterministic" or rounds_otherwise

    @property
    def passed(self) -> bool:
        """Was everything restored, or is all that was not allowed?"""
        if not self.evidence or self.when == "save":
            return False
        if self.crash and self.crash.safe != "yes":
            return False
        if self.is_noisy and NOISE not in self.allow:
            return False
        return all(map(self._accepts, self.evidence))

    def _accepts(self, check: AuditEvidence) -> bool:
        if check.restored == "yes":
            return True
        # Beside a suspect without proof, the true cause may be one that nobody has accepted.
        if not check.culprits or not all(culprit.is_certain for culprit in check.culprits):
            return False
        if check.restored == "unknown":
            return all(allows_path(self.allow, culprit.path) for culprit in check.culprits)
        return all(allows_loss(self.allow, self.carriers_of(c), c.path) for c in check.culprits)

    def carriers_of(self, culprit: Culprit) -> list[str]:
        """A generator that chose the rows, or may have, is lost data too."""
        has_other_rows = self.rows is not None and self.rows.rows in ("other", "unclear")
        if culprit.carrier == "rng" and (has_other_rows or culprit.shuffles):
            return ["rng", "data"]
        return [culprit.carrier]

    @property
    def keep(self) -> str | None:
        """The value of --keep that covers every culprit, if there is one that was not yet tried."""
        culprits = self.culprits
        if not culprits or not all(c.keep and c.is_certain and c.when != "save" for c in culprits):
            return None
        tried = parse_kept(self.settings.get("keep") or ())
        needed = {word for c in culprits for word in (c.keep, *self._data_with(c))}
        if needed <= set(tried):
            return None
        words = needed.union(tried)
        return ",".join([*(word for word in KEEPABLE if word in words), *sorted(paths_in(words))])

    def _data_with(self, culprit: Culprit) -> list[str]:
        return self.carriers_of(culprit) if culprit.carrier == "rng" else []

    @property
    def exit_status(self) -> int:
        if self.passed:
            return 0
        is_unsafe = self.crash is not None and self.crash.safe == "no"
        if self.restored == "no" or is_unsafe:
            return 1  # a gate may tolerate 3, so no known loss hides behind that
        return 3 if self.verdict == "nondeterministic" else 1
