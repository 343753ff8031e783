"""A spike that was stored when each remedy had one rerun, which ended with the window."""

from typing import Any

import numpy as np
import pandas as pd

from trainmem.measure.spike.names import (
    AS_IT_IS,
    CLIP,
    ENDING,
    HOLD,
    ROLL_BACK,
    SKIP,
    stays_slow,
    trial_name,
)

_KEEP_THE_SECOND_MOMENT = (AS_IT_IS, "reset the first moment")
_REMEDIES = (*_KEEP_THE_SECOND_MOMENT, "reset the second moment", SKIP, HOLD, ROLL_BACK, CLIP)


def with_trials(frame: pd.DataFrame, about: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    frame, start = frame.fillna({"held_out": np.inf}), about["first"] - 1
    courses = {name: frame[frame["branch"] == name] for name in _REMEDIES}
    courses = {name: course for name, course in courses.items() if len(course)}
    finals = {name: course["held_out"].tail(ENDING).mean() for name, course in courses.items()}
    later = frame["update"].max() - max([start, *(c["update"] for c in about["culprits"])])
    is_slow = stays_slow(about, later)
    margin = max(0.05 * abs(about["level"]), about["threshold"] / 5)
    holding = [name for name in finals if finals[name] <= about["level"] + about["threshold"]]
    allowed = [name for name in holding if not (is_slow and name in _KEEP_THE_SECOND_MOMENT)]
    good = (
        name for name in allowed if finals[name] <= min(map(finals.__getitem__, allowed)) + margin
    )
    rates, facts = courses[AS_IT_IS].set_index("update")["rate"], {}
    if about["cause"] == "rate":
        before, after = rates[about["jump"] - 1], rates[about["jump"]]
        facts = {
            "update": about["jump"],
            "before": before,
            "after": after,
            "cure": HOLD,
            "is_jump": True,
        }
    trials = [
        {"remedy": n, "start": start, "spikes_at": None, "holds": n in holding} for n in finals
    ]
    about = about | {"curve": "held_out", "facts": facts, "ruled_out": {}, "trials": trials}
    about |= {"recommendation": next(good, None), "stays_slow": is_slow, "margin": margin}
    copies = [course.assign(branch=trial_name(name, start)) for name, course in courses.items()]
    return pd.concat([frame, *copies], ignore_index=True), about
