"""What the reruns of a spike and its result share. This imports no torch."""

from collections.abc import Mapping
from typing import Any

# Other remedies are named as `what-if` takes them.
AS_IT_IS, SKIP, CLIP, ROLL_BACK = "go on", "skip", "clip", "roll back"
HOLD, SHUFFLE = "hold the rate", "shuffle"
ONE_MODE, KEEP_STATE = "stay in training mode", "keep the state"
DAMAGE, WITHOUT = "damage in the ", "without update "
ENDING = 3  # readings whose mean is a branch's final loss
SWOLLEN = 3  # times a moment's size without the culprits
ODD = 0.4  # in the logarithm: a tensor's statistic stands out from half as much again


def trial_name(remedy: str, start: int) -> str:
    return f"{remedy}, after update {start}"


def stays_slow(about: Mapping[str, Any], updates: int) -> bool:
    """Is the second moment still swollen after so many updates? Their losses hardly show that."""
    times, decay = (about[name].get("second moment") for name in ("excess", "decay"))
    return bool(times and decay and 1 + (times - 1) * decay**updates > SWOLLEN)
