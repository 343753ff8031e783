"""The result of `impact`: what each change to the state costs, and which one to make."""

from typing import Any

import numpy as np
from rich.filesize import decimal

from trainmem.measure.results.excess import (
    CHANCE,
    LATER,
    UNCHANGED,
    UNREAD,
    ExcessCurve,
    ExcessResult,
)
from trainmem.report.page import Finding

# How to tell the user to make each built-in change that saves space.
_ADVICE = {
    "optimizer reset": "The optimizer's state can go",
    "optimizer reset + warm-up": "The optimizer's state can go, if the resume warms up",
    "moments rebuilt": "The moments can go, if the resume rebuilds them from a few batches",
    "moments zeroed": "The moments can go",
    "first moment dropped": "The first moment can go",
    "optimizer in bf16": "Store the optimizer's state in bf16",
    "optimizer in fp16": "Store the optimizer's state in fp16",
    "optimizer in 8 bits": "Store the optimizer's moments in 8 bits",
    "second moment factored": "Store only the factors of the second moment",
}
_CONTROL = "warm-up alone"  # it drops nothing
_TRIFLE = 0.01  # of the margin; a smaller cost is rounding
_SLIGHT = 0.01  # of the checkpoint; savings that are this close count as equal


def saving_advice(change: str, saved: int, whole: int, *, is_own: bool = False) -> str:
    advice = f"Use {change!r}" if is_own or change not in _ADVICE else _ADVICE[change]
    return (
        f"{advice}: that saves {saved / whole:.0%} of the checkpoint "
        f"({decimal(int(saved))} of {decimal(whole)})"
    )


class ImpactResult(ExcessResult):
    measurement, title = "impact", "Impact"
    key, reference = "change", "keeping the state"

    def _own_figures(self, name: str) -> dict[str, Any]:
        rows = self.frame[self.frame["change"] == name]
        # Nothing says that the user's data reach to the end of their training.
        curve = self._curves[name]
        has_passed = not curve.diverged[-1] and curve.excess.interval()[1][-1] <= self.margin()
        is_open = self._no_verdict or curve.note in (LATER, UNREAD) or self._is_lowered(curve)
        lasting = "no" if has_passed and not is_open else "unknown"
        if curve.diverged[-1] and self._effect(curve) == "harmful":
            lasting = "yes"
        return {"lasting": lasting, "bytes_saved": int(rows["bytes_saved"].min())}

    @property
    def recommendation(self) -> str | None:
        """The harmless change that saves most bytes; of equals, the one that moves least."""
        rows = [row for row in self._with("harmless") if row["bytes_saved"] > 0]
        most = max((row["bytes_saved"] for row in rows), default=0) - _SLIGHT * self._bytes
        names = [row["change"] for row in rows if row["bytes_saved"] >= most]
        plainest_first = [name for name in dict.fromkeys((*_ADVICE, *names)) if name in names]
        return min(plainest_first, key=self._movement, default=None)

    def _movement(self, name: str) -> float:
        return max(float(np.abs(self._curves[name].excess.mean).max()), _TRIFLE * self.margin())

    def _is_lowered(self, curve: ExcessCurve) -> bool:
        return curve.note != CHANCE and bool((curve.excess.mean < -self.margin()).any())

    @property
    def _bytes(self) -> int:
        return int(self.frame["checkpoint_bytes"].max())

    def to_dict(self) -> dict[str, Any]:
        added = {"recommendation": self.recommendation, "checkpoint_bytes": self._bytes}
        return {**super().to_dict(), **added}

    def _decision(self) -> list[Finding]:
        harmless = [row for row in self._with("harmless") if row["change"] != _CONTROL]
        idle = [row for row in harmless if row["note"] == UNCHANGED]
        tried = [row for row in harmless if row not in idle]
        detail = f"Harmless: {self._listed(tried)}." if tried else ""
        if idle:
            detail += f" This changes nothing that the Learner holds: {self._listed(idle)}."
        return [Finding("What can the checkpoint do without?", self._answer(), detail.strip())]

    def _answer(self) -> str:
        verdicts, best = self.verdicts.set_index("change"), self.recommendation
        effects = set(verdicts["effect"])
        if best is not None:
            saved = verdicts.loc[best, "bytes_saved"]
            larger = verdicts[verdicts["bytes_saved"] > saved + _SLIGHT * self._bytes]
            is_the_users = best in self.manifest["settings"]["own"]
            advice = saving_advice(best, saved, self._bytes, is_own=is_the_users)
            needed = len(larger) and set(larger["effect"]) == {"harmful"}
            keep = "Keep the second moment. " if needed and best == "first moment dropped" else ""
            return (
                f"{keep}{advice}, at {self._cost([best])} "
                f"in the next {self.frame['step'].max()} steps."
            )
        if effects == {"harmless"}:
            return f"Any of these, at {self._cost(list(verdicts.index))}."
        if "harmless" in effects:
            return "Only what is harmless below, and none of that is known to save space."
        if effects == {"harmful"}:
            return "None of these: keep the state as it is."
        return "Cannot tell yet, so keep the state as it is for now."

    def _cost(self, names: list[str]) -> str:
        if not any(
            (self._curves[name].excess.floor() > _TRIFLE * self.margin()).any() for name in names
        ):
            return "no measurable cost"
        most = self.summary.loc[self.summary["change"].isin(names), "high"].max()
        return f"a cost of at most {most:.2g} in {self.metric}, which is within the margin"

    def _limits(self) -> str:
        return (
            "Each change is made once, as at one resume. Sizes leave out frozen weights. "
            f"{super()._limits()} Smaller updates after a change can lower the loss for a while, "
            "which is no real gain."
        )
