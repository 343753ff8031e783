"""Where the damage of a bad batch lives: in the weights, or in a moment."""

import math

from trainmem.measure.spike.courses import BranchCourse, Intervention
from trainmem.measure.spike.inquiry import Inquiry
from trainmem.measure.spike.names import DAMAGE, SKIP
from trainmem.state.carriers import Key
from trainmem.state.optimizers import FIRST_MOMENTS, SECOND_MOMENTS
from trainmem.state.ranks import gathered
from trainmem.state.snapshot import State
from trainmem.state.values import local, tensors

_MOMENTS = {"first moment": FIRST_MOMENTS, "second moment": SECOND_MOMENTS}


def transplants(inquiry: Inquiry) -> tuple[dict[str, BranchCourse], dict[str, float]]:
    """The run without the culprits, but with one part of the state as they left it.

    With those courses comes each moment's size, over that without the culprits.
    """
    window, after = inquiry.window, inquiry.culprits[-1] + 1
    damaged, clean = (
        window.states(Intervention(skip, keep=[after]), inquiry.start, inquiry.state)[after]
        for skip in ((), inquiry.culprits)
    )
    parts = {"weights": list(damaged.only(("weights", "buffers")))}
    for name, slots in _MOMENTS.items():
        if keys := [key for key in damaged.only("optimizer") if key.slot in slots]:
            parts[name] = keys
    courses, excess = {}, {}
    for name, keys in parts.items():
        if name in _MOMENTS:
            excess[name] = _times_as_large(damaged, clean, keys)
        # Without the second moment that divides it, the first would do far more than it did.
        scale = parts.get("second moment", []) if name == "first moment" else []
        state = clean.take_keys([*keys, *scale], source=damaged)
        courses[DAMAGE + name] = window.run(Intervention(), after, state, inquiry.courses[SKIP])
    return courses, excess


def _times_as_large(damaged: State, clean: State, keys: list[Key]) -> float:
    """The geometric mean over its values, since a few huge ones would make a plain mean."""
    damaged_tensors, clean_tensors = (
        tensors([state[k] for k in keys if k in clean]) for state in (damaged, clean)
    )
    total, count = 0.0, 0
    for one, other in zip(damaged_tensors, clean_tensors, strict=True):
        logs = local(one).float().abs().log() - local(other).float().abs().log()
        total += float(logs.nan_to_num(0, 0, 0).sum())
        count += int(logs.isfinite().sum())
    return math.exp(sum(gathered(total)) / max(1, sum(gathered(count))))
