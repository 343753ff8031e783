"""What an audit found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

EXIT_STATUS = {"exact": 0, "diverged": 1, "nondeterministic": 3}

_SAVE_ALL = " trainmem.save_state and restore_state do this for a Learner."
_FIXES = {
    "weights": "Load with strict=True, so that a missing or renamed key (_orig_mod., module.) is "
    "an error, and save the weights in their own dtype.",
    "buffers": "Save model.state_dict(), not its parameters alone, and make the buffer persistent.",
    "gradients": "Save only right after an update, never in the middle of accumulation; or save "
    "each parameter's .grad too.",
    "optimizer": "Save optimizer.state_dict() as it is, without casting, and load it. A wrapper's "
    "own state needs saving too.",
    "schedule": "Build the scheduler before loading, then load both the optimizer's state and the "
    "scheduler's. Save after scheduler.step(), with any counter that sets a hyperparameter.",
    "scaler": "Save scaler.state_dict() after scaler.update(), and load it.",
    "average": "Save and load the average's weights together with its count of updates.",
    "rng": "Save the state of every generator in use, and restore it last: after the model is "
    "built, and after any evaluation or loader set-up that only a resume does." + _SAVE_ALL,
    "data": "Save the position in the data and whatever fixes its order, with any batch that is "
    "already drawn. torchdata's StatefulDataLoader keeps a loader's position.",
    "wiring": "Load into the existing parameters (no assign=True), or build the optimizer after "
    "loading. Tie and freeze parameters again on resume.",
    "other": "Save this value with the checkpoint, and set it on resume.",
}
_FIX_SAVE = "Save from a copy, and draw any random name from a generator of its own."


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

    @property
    def fix(self) -> str:
        return _FIX_SAVE if self.when == "save" else _FIXES[self.carrier]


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
class Audit:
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

    def __repr__(self) -> str:
        from trainmem.audit.wording import text

        return text(self)

    def to_dict(self) -> dict[str, Any]:
        nothing = 0.0 if self.verdict == "exact" else None
        damage = dict.fromkeys(("weights", "predictions", "in_updates"), nothing)
        if self.damage:
            damage = {name: getattr(self.damage, name) for name in damage} | asdict(self.damage)
        return {
            "format": 1,
            **asdict(self),
            "damage": damage,
            "culprits": [{**asdict(each), "fix": each.fix} for each in self.culprits],
        }

    def report(self, path: str | Path) -> Path:
        from trainmem.audit.wording import page

        return page(self).write(path)
