"""Read a change as a user types it, such as "lr*0.5 + beta2=0.95". This imports no torch."""

import math
import re
from typing import NamedTuple

from trainmem.errors import InputError, check_choice
from trainmem.learner.settings import Setting

STATE_CHANGES = (
    *("optimizer reset", "optimizer reset + warm-up", "warm-up alone", "first moment dropped"),
    *("moments zeroed", "moments rebuilt", "optimizer in bf16", "optimizer in fp16"),
    *("optimizer in 8 bits", "second moment factored", "schedule restarted", "buffers reset"),
    *("gradients dropped", "scaler reset", "average restarted", "rng lost", "data position lost"),
)
_OTHER_NAMES = {
    **dict.fromkeys(("learning_rate", "rate"), "lr"),
    **dict.fromkeys(("epsilon", "ε"), "eps"),
    **dict.fromkeys(("β1", "beta_1"), "beta1"),
    **dict.fromkeys(("β2", "beta_2"), "beta2"),
    "wd": "weight_decay",
    "warm-up": "warm-up alone",
}
_PLUS = re.compile(r"(?<![\d.]e)\+")  # but not the one in 1e+3
_SETTING = re.compile(r"([\w -]+?)\s*(\*=?|×|/|=)\s*(.*)")


class ParsedChange(NamedTuple):
    of_state: tuple[str, ...]  # names of built-in changes, which are made once
    settings: tuple[Setting, ...]  # which hold for the whole branch


def parsed(text: str) -> ParsedChange:
    of_state, settings = [], []
    for part in _PLUS.split(" ".join(text.lower().split())):
        if match := _SETTING.fullmatch(part.strip()):
            settings.append(_setting(*match.groups()))
        else:
            of_state.append(_state_change(part.strip()))
    names = [setting.name for setting in settings]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{text!r} sets {twice[0]} twice; give each value a change of its own.")
    return ParsedChange(tuple(of_state), tuple(settings))


def _state_change(part: str) -> str:
    name = _OTHER_NAMES.get(part, part)
    try:
        check_choice("change", name, STATE_CHANGES)
    except InputError as error:
        raise InputError(f"{error} A hyperparameter is given as lr*0.5 or beta2=0.95.") from None
    return name


def _setting(name: str, operator: str, number: str) -> Setting:
    name = re.sub("[ -]", "_", name)
    name = _OTHER_NAMES.get(name, name)
    try:
        value = 1 / float(number) if operator == "/" else float(number)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise InputError(
            f"{name}{operator} must be followed by one number, 0 or more, and not by {number!r}. "
            "Join several changes with +."
        )
    is_factor = operator != "="
    if name in ("beta1", "beta2", "momentum") and (is_factor or value >= 1):
        raise InputError(f"{name} takes a value below 1, as in {name}=0.95.")
    if name == "clip" and (is_factor or not value):
        raise InputError("clip takes the largest norm of the gradient, above 0, as in clip=1.")
    return Setting(name, value, is_factor)
