"""Make one change of the parts that a user typed."""

import copy
from collections.abc import Sequence
from functools import partial

from trainmem.errors import InputError
from trainmem.learner.loop import LoopEngine
from trainmem.learner.phase import groups_of
from trainmem.learner.settings import CLIP
from trainmem.measure.changes.parsing import ParsedChange, parsed
from trainmem.measure.changes.state import CHANGES, Change, Start
from trainmem.measure.runner.measurement import Branches


def change_from(text: str, loop: LoopEngine) -> Change:
    """Refuses a change that does not apply to this Learner."""
    names, settings = ParsedChange((text,), ()) if text in CHANGES else parsed(text)
    for name in names:
        if not CHANGES[name].applies(loop):
            raise InputError(f"The change {name!r} needs {CHANGES[name].needs}; leave it out.")
    groups = groups_of(loop.learner.optimizers)
    has_one_rate = not loop.learner.schedulers and len({float(g["lr"]) for g in groups}) == 1
    for setting in settings:
        setting.check(groups)
        if setting.name == "lr" and not (setting.is_factor or has_one_rate):
            raise InputError(
                f"{text!r} is ambiguous, since the rate follows a schedule or differs between "
                "parameter groups; give a factor on it, as in lr*0.5."
            )
    return Change(
        partial(_joined, [CHANGES[name] for name in names]),
        settings=settings,
        batchable=len(names) < 2 and all(setting.name != CLIP for setting in settings),
    )


def _joined(parts: Sequence[Change], run: Branches) -> Start:
    whole = Start(run.start)
    for part in parts:
        so_far = copy.copy(run)
        so_far.start = whole.state
        start = part.start(so_far)
        if len(parts) == 1:
            return start
        whole = Start(
            whole.state.take_keys(run.start.differences(start.state), source=start.state),
            max(whole.bytes_saved, start.bytes_saved),
            whole.warm or start.warm,
            whole.redraws or start.redraws,
        )
    return whole
