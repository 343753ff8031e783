"""Step sizes, and whether they meet the Robbins–Monro conditions Σa = ∞ and Σa² < ∞."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmem.errors import InputError
from trainmem.sa.noise.source import check_range, floats


@dataclass(frozen=True)
class Schedule:
    """The step sizes a(n) = scale / (n + 1 + offset)^power.

    With the defaults, h = z − x makes x the running mean of Z.

    Args:
        scale: The numerator.
        power: How fast the steps fall. Runs converge for a power above 0.5 and at most 1.
        offset: Keeps the first steps small.

    Example:
        >>> from trainmem import sa
        >>> sa.Schedule(scale=2, offset=1)(2)
        0.5
    """

    scale: float = 1.0
    power: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_range("scale", self.scale, 1e-300, 1e300)
        check_range("power", self.power, 0, 10)
        check_range("offset", self.offset, 0, 1e300)

    def __call__(self, n: Any) -> Any:
        return self.scale / (n + 1.0 + self.offset) ** self.power


def step_sizes(schedule: Any, steps: int, runs: int) -> tuple[np.ndarray, list[str]]:
    """A row of step sizes for all runs or for each, with any caution.

    `schedule` is a Schedule, a constant, a function of n, or an array of shape (steps,) or, for
    random steps, (runs, steps).
    """
    if schedule is None or isinstance(schedule, int | float):
        schedule = Schedule() if schedule is None else Schedule(schedule, 0)
    if isinstance(schedule, Schedule):
        return schedule(np.arange(steps))[None], _cautions(schedule.power, 0.0, "")
    given = [schedule(n) for n in range(steps)] if callable(schedule) else schedule
    sizes = np.atleast_2d(floats(given, "schedule"))
    if sizes.shape not in ((1, steps), (runs, steps)) or sizes.min() < 0:
        raise InputError(f"schedule must give {steps:,} step sizes, none of them negative.")
    if steps < 64:
        return sizes, []
    # Each doubling of n multiplies the sum of n^-power over a block by 2^(1 - power).
    early, late = (sizes[:, steps // k : 2 * (steps // k)].mean() for k in (4, 2))
    power = float(np.log2(early / late)) if early and late else np.inf
    return sizes, _cautions(power, 0.02, ", as far as these steps show")


def _cautions(power: float, slack: float, hedge: str) -> list[str]:
    if power <= 0.5 + slack:
        fault = "Σa² is infinite, so runs may keep fluctuating around their limit"
    elif power > 1 + slack:
        fault = "Σa is finite, so runs may stop short of their limit"
    else:
        return []
    return [
        f"The step sizes fall as n^-{max(power, 0):.2g}{hedge}, which breaks the Robbins–Monro "
        f"conditions: {fault}. Use a power above 0.5 and at most 1."
    ]
