"""Find a spike, and prove its cause: with that taken away, a rerun has no spike."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainmem.learner.phase import groups_of
from trainmem.measure.changes.parsing import parsed
from trainmem.measure.spike.courses import BranchCourse, Intervention, Window
from trainmem.measure.spike.culprits import LOOK_BACK, CulpritSearch
from trainmem.measure.spike.names import AS_IT_IS, HOLD, KEEP_STATE, ONE_MODE, SKIP
from trainmem.measure.spike.script_edits import edits_near
from trainmem.measure.spike.staleness import Staleness
from trainmem.stats.spikes import Spike, find_jump, find_spike, rises

LOWER_RATES = ("lr*0.3", "lr*0.1", "lr*0.03")
_JUMP = 1.5  # of the rate, from one update to the next
_CHANGED, _LEAST_CHANGED = 14, 4  # batches that show whether the data stay changed
_GOLDEN = (math.sqrt(5) - 1) / 2
_SMALLER_BETA2 = (0.95, 0.9)


def changed(text: str) -> Intervention:
    return Intervention(settings=parsed(text).settings)


def shuffled(start: int, end: int) -> Intervention:
    """Evenly, since whole batches in a random order may still come in runs."""
    order = start + np.argsort(np.arange(1, end - start + 1) * _GOLDEN % 1)
    return Intervention(order=dict(enumerate(order.tolist(), start)))


@dataclass
class Inquiry:
    """Updates and readings go by their index in the window. Reading i comes before update i."""

    window: Window
    courses: dict[str, BranchCourse] = field(default_factory=dict)  # to show, by name
    cause: str = "none"
    facts: dict[str, Any] = field(default_factory=dict)  # of the cause. "at" is an update's index
    cures: dict[str, Intervention] = field(default_factory=dict)  # that the cause suggests
    ruled_out: dict[str, str] = field(default_factory=dict)  # why, by cause
    culprits: list[int] = field(default_factory=list)

    def run(self) -> None:
        window = self.window
        self._staleness = Staleness(window)
        window.before_step = self._staleness.note
        self.original = self.courses[AS_IT_IS] = window.run(Intervention())
        window.before_step = lambda optimizer: None
        self.of_held_out = find_spike(self.original.held_out, self.original.loss)
        self._lasting = find_jump(self.original.loss, lasting=True)
        spike = self.of_held_out or self._lasting or find_jump(self.original.loss)
        if spike is None:
            return
        self.spike = spike
        onset = min(spike.onset, (self._lasting or spike).onset)
        self.start = max(0, onset - 1 - LOOK_BACK)
        self.state = window.states(Intervention(keep=[self.start]))[self.start]
        self._near = range(self.start, min(spike.crossing + 1, window.count))
        self.search = CulpritSearch(window, self.original, spike, self._rerun, self.left)
        # A cure for a later cause would also hide an earlier one, as a lower rate hides most.
        proofs = (self._script, self._data, self._batches_or_jump, self._steps)
        self.cause = next(filter(None, (prove() for prove in proofs)), "unknown")
        self.ruled_out.pop(self.cause, None)

    def _rerun(self, plan: Intervention) -> BranchCourse:
        return self.window.run(plan, self.start, self.state, self.original)

    def left(self, course: BranchCourse) -> Spike | None:
        """The spike that a course still has within the window."""
        count = self.window.count
        if self.of_held_out:
            return rises(course.held_out[: count + 1], self.spike.threshold)
        if jump := find_jump(course.loss[:count], lasting=self._lasting is not None):
            return jump
        # A jump that was just significant is not gone for being a little lower.
        span = course.loss[self.spike.onset - 1 :][:4]
        span = span[~np.isnan(span)]
        is_up = len(span) and np.median(span) > self.spike.level + self.spike.threshold / 2
        return self.spike if self._lasting and is_up else None

    def _is_cure(self, plan: Intervention) -> bool:
        """From the window's start, since what builds up slowly may be too far gone later."""
        return self.left(self.window.run(plan)) is None

    def _script(self) -> str | None:
        if self.window.replay:
            self.ruled_out["mode"] = "no module changes its mode there"
            self.ruled_out["state reset"] = "the script resets nothing there"
        # What the script does may take a while to show, and would then pass for a stale moment.
        near = range(max(0, self.start - 2 * LOOK_BACK), self._near.stop)
        for edit in edits_near(self.window, near):
            course = self.window.run(Intervention(edit=edit.undone))
            if self.left(course) is None or self._was_its_jump(course, edit.facts["at"]):
                self.facts = edit.facts
                name = ONE_MODE if edit.cause == "mode" else KEEP_STATE
                self.cures[name] = Intervention(edit=edit.mended)
                return edit.cause
            line = edit.facts["line"] or "the script"
            self.ruled_out[edit.cause] = f"the spike stays without what {line} does"
        return None

    def _was_its_jump(self, without: BranchCourse, at: int) -> bool:
        """The held-out loss may drift anyway, where the training loss jumps only with the edit."""
        count = self.window.count
        jump = find_jump(self.original.loss[:count])
        if not (jump and at < jump.onset <= at + 2) or find_jump(without.loss[:count]):
            return False
        self.spike, self.of_held_out = jump, None
        return True

    def _data(self) -> str | None:
        window, jump = self.window, self._lasting
        self.ruled_out["data"] = "the batches do not get harder for good"
        if jump is None or window.count - jump.onset < _LEAST_CHANGED:
            return None
        at = jump.onset - 1
        first = max(0, at - _CHANGED)
        window.loop.load(window.loop.base)
        losses = [
            window.losses_on(batches).mean() for batches in window.updates[first : at + _CHANGED]
        ]
        before, after = losses[: at - first], losses[at - first :]
        harder = np.quantile(after, 0.25, method="lower") - np.median(before)
        later = self.original.loss[at : at + _CHANGED]
        seen = np.quantile(later, 0.25, method="lower") - jump.level
        if not harder > max(seen / 2, float(np.std(before))):
            return None
        mixed = window.run(shuffled(0, window.count))
        if find_jump(mixed.loss, lasting=True):
            self.ruled_out["data"] = "the batches get harder, but the jump stays if they are mixed"
            return None
        self.spike, self.of_held_out = jump, None
        self.facts = {"at": at, "before": np.median(before), "after": np.median(after)}
        return "data"

    def _batches_or_jump(self) -> str | None:
        self.culprits = self.search.one()
        if not self.culprits and self._rate_jump():
            return "rate"
        self.culprits = self.culprits or self.search.several()
        if not self.culprits:
            self.ruled_out["batches"] = "leaving out those that stand out does not remove it"
            if self.search.innocent:
                self.ruled_out["batches"] = "those that stand out are ordinary for an earlier state"
            return None
        self.courses[SKIP] = self.search.left_out(self.culprits)
        self.cures[SKIP] = Intervention(skip=self.culprits)
        # What rose before them was drift.
        self.spike = self.spike._replace(onset=max(self.spike.onset, self.culprits[0] + 1))
        return "batches"

    def _rate_jump(self) -> bool:
        rates = self.original.rate
        self.ruled_out["rate"] = "it does not rise there"
        at = next((at for at in self._near if at and rates[at] > _JUMP * rates[at - 1] > 0), None)
        return at is not None and self._holding_cures(at - 1, at)

    def _holding_cures(self, before: int, after: int) -> bool:
        rates = self.original.rate
        plan = Intervention(most_rate=float(rates[before]))
        if not self._is_cure(plan):
            self.ruled_out["rate"] = "it rises, but the spike stays if it is held"
            return False
        self.cures[HOLD] = plan
        self.facts = {"at": after, "before": rates[before], "after": rates[after], "cure": HOLD}
        self.facts["is_jump"] = after == before + 1
        return True

    def _steps(self) -> str | None:
        """The steps have grown too large: by the rate, or by what divides them."""
        rates, onset = self.original.rate, self.spike.onset - 1
        is_warming_up = onset > 1 and bool((np.diff(rates[: onset + 1]) > 0).all())
        if is_warming_up and self._holding_cures(0, onset):
            return "rate"
        # A larger ε shortens the steps too, so it proves little while the rate is on its way up.
        if not is_warming_up and self._second_moment():
            return "second moment"
        for text in LOWER_RATES:
            if self._is_cure(changed(text)):
                self.facts = {"at": onset, "before": rates[0], "after": rates[onset], "cure": text}
                return "rate" if is_warming_up else "instability"
        self.ruled_out["instability"] = f"it comes even with {LOWER_RATES[-1]}"
        return None

    def _second_moment(self) -> bool:
        layer = self._staleness.stalest(self.spike.onset - 1, self.spike.peak - 1)
        self.ruled_out["second moment"] = "no layer's gradient outgrows one"
        if layer is None:
            return False
        group = groups_of(self.window.loop.learner.optimizers)[0]
        texts = []
        if group.get("betas") or group.get("alpha"):
            beta2 = group["betas"][1] if group.get("betas") else group["alpha"]
            texts += [f"beta2={value}" for value in _SMALLER_BETA2 if value < beta2][:1]
        if type(group.get("eps")) is float:
            # An ε acts once it is as large as the root of the moment, to which it is added.
            least = 10.0 ** math.ceil(math.log10(max(layer["root"], 2 * group["eps"], 1e-30)))
            texts += [f"eps={least:g}", f"eps={10 * least:g}"]
        cures = [text for text in texts if self._is_cure(changed(text))]
        if not cures:
            self.ruled_out["second moment"] = "neither a larger eps nor a smaller beta2 removes it"
            return False
        self.cures |= {text: changed(text) for text in cures}
        others = self.window.run(shuffled(0, self.window.count))
        self.facts = layer | {"cures": cures, "with_any_batch": self.left(others) is not None}
        return True
