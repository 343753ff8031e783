"""Scenarios about where runs end. Each docstring is shown to the user."""

from typing import Any

import numpy as np

from trainmem.sa.noise import finite, long_memory
from trainmem.sa.noise.source import Noise, check_range
from trainmem.sa.scenarios.outcome import (
    Check,
    ScenarioEvidence,
    limit_checks,
    mean_check,
    share_check,
)
from trainmem.sa.simulation.iteration import sample, simulate
from trainmem.sa.simulation.schedules import Schedule
from trainmem.sa.theory.prediction import compare, predict

SIGNS = (-1.0, 1.0)


def running_mean(x: float, z: float) -> float:
    return z - x


def coin(heads: float) -> list[float]:
    return [1 - heads, heads]


def lag_two(copy: float) -> np.ndarray:
    """The kernel that repeats the symbol before the last with chance `copy`."""
    return np.array([[coin(1 - copy)] * 2, [coin(copy)] * 2])


def _limits(noise: Noise, x0: float = 0.5, **options: Any) -> ScenarioEvidence:
    comparison = compare(running_mean, noise, x0, **options)
    return ScenarioEvidence.of(comparison, limit_checks(comparison))


def classes(left: float = 0.3, **options: Any) -> ScenarioEvidence:
    """The closed class that the noise falls into decides where a run ends.

    From a transient state the noise enters {1, 2} with chance `left`, and otherwise {3, 4}.
    """
    left = check_range("left", left, 0, 1)
    matrix = np.zeros((5, 5))
    matrix[0, [0, 1, 3]] = 0.5, left / 2, (1 - left) / 2
    matrix[1:3, 1:3], matrix[3:, 3:] = [[0.7, 0.3], [0.3, 0.7]], [[0.8, 0.2], [0.6, 0.4]]
    return _limits(finite.markov(matrix, start=0), 0.0, **options)


def mixture(low: float = 0.1, high: float = 0.9, **options: Any) -> ScenarioEvidence:
    """A pooled mimic hides components that share states.

    Each run picks a coin once, with heads at chance `low` or `high`, and averages its tosses.
    """
    return _limits(finite.mixture([coin(low), coin(high)]), **options)


def echo(copy: float = 1.0, **options: Any) -> ScenarioEvidence:
    """Two bits, repeated for ever, look like a fair coin to the mimic.

    Z(n+1) is Z(n−1) with chance `copy`, starting from two fair bits.
    """
    return _limits(finite.higher_order(lag_two(copy)), **options)


def hidden(stay: float = 0.95, **options: Any) -> ScenarioEvidence:
    """A hidden state leaves the limit alone and widens the spread around it.

    A mood that lasts with chance `stay` a step makes heads likely (0.8) or unlikely (0.2).
    """
    return _limits(finite.hidden([coin(1 - stay), coin(stay)], [coin(0.2), coin(0.8)]), **options)


def imprint(length: int = 3, **options: Any) -> ScenarioEvidence:
    """The first few symbols choose the kernel for ever.

    After `length` fair tosses, heads has chance 0.8 if all were heads, and 0.3 otherwise.
    """
    kernels = [[coin(heads)] * 2 for heads in (0.5, 0.3, 0.8)]
    return _limits(finite.imprinted(kernels, lambda z: 1 + all(z), length=length), **options)


def urn(red: float = 1.0, blue: float = 1.0, **options: Any) -> ScenarioEvidence:
    """A Pólya urn has a continuum of limits.

    The share of red tends to a Beta(red, blue) variable: uniform, from one ball of each colour.
    """
    comparison = compare(running_mean, long_memory.polya_urn((blue, red)), 0.5, **options)
    ends, total = comparison.true.final, red + blue
    variance = red * blue / (total**2 * (total + 1))
    checks = [
        mean_check("mean of the limits", red / total, ends),
        mean_check("their variance", variance, (ends - red / total) ** 2),
    ]
    return ScenarioEvidence.of(comparison, checks)


def replay(stay: float = 0.9, *, runs: int, steps: int, seed: int) -> ScenarioEvidence:
    """A recorded log can stand in for the noise, and its components are found from the data.

    The log is synthetic: sticky runs (chance `stay`) of which about a third lean to 1.
    """
    lasting = check_range("stay", stay, 0, 1)
    kernels = [lasting * np.eye(2) + (1 - lasting) * np.array(coin(p)) for p in (0.2, 0.8)]
    log = sample(finite.mixture(kernels, [2 / 3, 1 / 3]), steps, runs=runs, seed=seed)
    return _limits(long_memory.replay(log), runs=runs, steps=steps, seed=seed)


def feedback(strength: float = 0.5, **options: Any) -> ScenarioEvidence:
    """Noise that depends on the iterate is averaged under its distribution at the current x.

    Half the time Z is redrawn, with heads at chance 0.2 + strength·x: the limit solves for x.
    """
    strength = check_range("strength", strength, -0.2, 0.8)

    def kernel(x: float) -> np.ndarray:
        p = (0.2 + strength * x) / 2
        return np.array(((1 - p, p), (0.5 - p, 0.5 + p)))

    noise = finite.markov(kernel, states=2)
    return _limits(noise, schedule=Schedule(1, 0.8), bounds=(0, 1), **options)


def splitting(edge: float = 0.2, **options: Any) -> ScenarioEvidence:
    """Classes can split as x moves, and the mean field jumps there.

    The noise on ±1 switches sides only while |x| is below `edge`. Past it, it is stuck for good.
    """

    def kernel(x: float) -> np.ndarray:
        switch = 0.2 * max(0.0, 1 - abs(x) / edge)
        return np.array(((1 - switch, switch), (switch, 1 - switch)))

    edge = check_range("edge", edge, 0.01, 10)
    noise = finite.markov(kernel, states=2, values=SIGNS)
    return _limits(noise, 0.0, schedule=Schedule(1, 1, 50), **options)


def bottleneck(switch: float = 1e-4, **options: Any) -> ScenarioEvidence:
    """The ODE fails where the spectral gap is not large against the step size.

    The noise changes between 0 and 1 with chance `switch` a step, too rarely to average out.
    """
    noise = finite.markov([coin(switch), coin(1 - switch)])
    comparison = compare(running_mean, noise, 0.5, **options)
    distance = mean_check("distance from the limit", 0, np.abs(comparison.true.final - 0.5))
    return ScenarioEvidence.of(comparison, [distance])


def wells(start: float = 0.1, **options: Any) -> ScenarioEvidence:
    """With two attractors in one class, early noise picks the limit.

    h = x − x³ + Z from x at `start`, with Z a sticky ±1.
    """
    noise = finite.markov([coin(0.2), coin(0.8)], values=SIGNS)
    schedule = Schedule(0.5, 0.7, 5)
    comparison = compare(lambda x, z: x - x**3 + z, noise, start, schedule=schedule, **options)
    return ScenarioEvidence.of(comparison, limit_checks(comparison))


def cycle(radius: float = 1.0, **options: Any) -> ScenarioEvidence:
    """A limit need not be a point.

    x turns in the plane and is pulled in, while the noise pushes it out to `radius` on average.
    """
    radius = check_range("radius", radius, 0.2, 2)
    noise = finite.markov([coin(0.3), coin(0.7)], values=[0, 2 * radius**2])

    def h(x: np.ndarray, z: float) -> tuple[float, float]:
        push = z - x[0] ** 2 - x[1] ** 2
        return push * x[0] - x[1], push * x[1] + x[0]

    comparison = compare(h, noise, [0.3, 0.0], schedule=Schedule(0.5, 0.7, 20), **options)
    orbit, ends = comparison.prediction.limits[0].place.points, comparison.true.final
    check = mean_check("radius", np.hypot(*orbit.T).mean(), np.hypot(*ends.T))
    return ScenarioEvidence.of(comparison, [check])


def divergence(bound: float = 2.0, **options: Any) -> ScenarioEvidence:
    """A run that diverges is flagged, and projection holds it.

    h = x + Z runs away from 0. The same iteration is then kept within a `bound` of 0.
    """
    noise, bound = finite.markov(coin(0.5), values=SIGNS), check_range("bound", bound, 1.5, 1e6)
    settings = {"schedule": Schedule(1, 0.6), **options}

    def h(x: float, z: float) -> float:
        return x + z

    free, held = (
        simulate(h, noise, 0.0, **settings),
        compare(h, noise, 0.0, bounds=(-bound, bound), **settings),
    )
    runaway = predict(h, noise, 0.0, **settings).limits[0].kind == "diverges"
    checks: list[Check] = [share_check("share that diverges if free", runaway, free.diverged)]
    return ScenarioEvidence.of(held, checks + limit_checks(held))
