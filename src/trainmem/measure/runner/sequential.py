"""Add repeats until the verdicts are settled, or the time is spent."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trainmem.measure.results.result import Result
from trainmem.state.ranks import gathered

R = TypeVar("R", bound=Result)

# The counts at which it may stop. Each look gets an equal part of the 5% risk, so the intervals of
# all looks hold at once, and with them those of the one that it stops at. A stop for time does not
# depend on the data, and takes the place of a later look.
LOOKS = (8, 16, 32, 64, 128)
LEVEL = 1 - 0.05 / len(LOOKS)
FEWEST = 4  # repeats, however long they take


def until_settled(
    result_with: Callable[[int, Mapping[str, Any]], R], done: int, budget: float
) -> R:
    """`result_with(count, analysis)` measures up to `count` repeats, of which `done` exist."""
    began = time.monotonic()
    count = max(done, FEWEST)
    result = result_with(count, {"level": LEVEL})
    for look in (look for look in LOOKS if look > count):
        if count >= LOOKS[0] and not result.is_open:
            break
        spent = gathered(time.monotonic() - began)[0]
        affordable = count + int((budget - spent) / spent * max(1, count - done))
        count = min(look, max(count, affordable))
        result = result_with(count, {"level": LEVEL})
        if count < look:
            if result.is_open:
                result.manifest["analysis"]["budget_ended"] = True
            break
    return result
