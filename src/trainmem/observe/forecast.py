"""Run a scheduler ahead, to learn whether another position would give other rates."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from trainmem.state.values import copied, is_data

_STEPS_AHEAD = 1000  # some hundredths of a second


def rates_ahead(scheduler: Any) -> list[tuple[float, ...]]:
    """This moves the scheduler on. It gives fewer rates if it ends, and none without its metric."""
    rates = []
    with warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")
        for _ in range(_STEPS_AHEAD):
            scheduler.step()
            rates.append(tuple(float(group["lr"]) for group in scheduler.optimizer.param_groups))
    return rates


def gives_the_same_rates(scheduler: Any, counts: Mapping[str, int]) -> bool:
    """With these counts in place of its own, as an exponential decay does. It stays as it is.

    False for one that would run the user's code, and for constant rates, which may change later.
    """
    fields = {name: value for name, value in vars(scheduler).items() if name != "optimizer"}
    if not (type(scheduler).__module__.startswith("torch.") and is_data(fields)):
        return False
    forecasts = []
    for changes in ({}, counts):
        twin = copy.copy(scheduler)
        groups = [
            {name: copied(value) for name, value in group.items() if name != "params"}
            for group in scheduler.optimizer.param_groups
        ]
        vars(twin).update(copied(fields), **changes, _step_count=2)  # past its first-step checks
        twin.optimizer = SimpleNamespace(param_groups=groups, defaults={})
        forecasts.append(rates_ahead(twin))
    return forecasts[0] == forecasts[1] and len(set(forecasts[0])) > 1
