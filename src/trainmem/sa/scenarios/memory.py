"""Scenarios about memory that the limit does not show. Each docstring is shown to the user."""

from typing import Any

import numpy as np

from trainmem.errors import check_count
from trainmem.sa.noise import finite, long_memory
from trainmem.sa.noise.source import Noise, check_range
from trainmem.sa.results import Figures
from trainmem.sa.scenarios.limits import SIGNS, lag_two, running_mean
from trainmem.sa.scenarios.outcome import Check, ScenarioEvidence, mean_check
from trainmem.sa.simulation.iteration import sample, simulate
from trainmem.sa.theory.frozen import long_run_shares, mimic, word_shares
from trainmem.sa.theory.prediction import compare
from trainmem.sa.theory.validity import drift_variance


def _chart(caption: str, *arguments: Any, **options: Any) -> Figures:
    from trainmem.sa.plots import lines

    return [(lines(*arguments, **options), caption)]


def error_bar(copy: float = 0.9, **options: Any) -> ScenarioEvidence:
    """The mimic keeps the limit, but not the error bar.

    On ±1, Z(n+1) copies Z(n−1) with chance `copy` and otherwise negates it. x is its mean.
    """
    noise = finite.higher_order(lag_two(check_range("copy", copy, 0.001, 0.999)), values=SIGNS)
    comparison, checks = compare(running_mean, noise, 0.0, **options), []
    sources = {
        "true noise": (noise, comparison.true),
        "mimic": (mimic(noise).noise, comparison.mimic),
    }
    for name, (source, runs) in sources.items():
        assert source.model is not None and runs is not None
        variance = drift_variance(source.model, 0.0, np.array(SIGNS)[:, None])
        checks.append(mean_check(f"n·Var x, {name}", variance, options["steps"] * runs.final**2))
    return ScenarioEvidence.of(comparison, checks)


def higher_order(copy: float = 0.9, *, runs: int, steps: int, seed: int) -> ScenarioEvidence:
    """An update that reads three symbols needs a mimic of second order.

    On ±1, Z(n+1) copies Z(n−1) with chance `copy`. The quantity is the mean of Z(n)·Z(n−2).
    """
    check_count("steps", steps, 3)
    noise = finite.higher_order(lag_two(copy), values=SIGNS)
    sources = {"true noise": noise} | {
        f"mimic, order {k}": mimic(noise, order=k).noise for k in (1, 2)
    }
    checks: list[Check] = []
    curves = {}
    for name, source in sources.items():
        z = sample(source, steps, runs=runs, seed=seed + len(checks))
        products = z[:, 2:] * z[:, :-2]
        checks.append(mean_check(name, _lagged_product(source), products.mean(axis=1)))
        curves[name] = np.cumsum(products[0]) / np.arange(1, steps - 1)
    axes = "Mean of Z(n)·Z(n−2)", "step", "running mean", "x"
    levels = [check.predicted for check in checks]
    n = np.arange(1, steps - 1)
    return ScenarioEvidence(
        checks, lambda: _chart("One run of each.", n, curves, *axes, predicted=levels)
    )


def _lagged_product(noise: Noise) -> float:
    assert noise.model is not None
    matrix = noise.model.matrix(0.0)
    triples = word_shares(noise.model, matrix, long_run_shares(matrix, noise.model.initial), 3)
    return float(np.einsum("abc,a,c->", triples, SIGNS, SIGNS))


def elephant(p: float = 0.9, *, runs: int, steps: int, seed: int) -> ScenarioEvidence:
    """The elephant walk forgets in the mean, and remembers in its fluctuations.

    Each step repeats a random past one with chance `p`. Var S(n) grows as n/(3 − 4p) below
    p = ¾, as n·ln n at it, and as n^(4p − 2) above.
    """
    walks = simulate(running_mean, long_memory.elephant(p), 0.0, runs=runs, steps=steps, seed=seed)
    n, drift = np.arange(1, steps), 2 * p - 1
    first, second = np.cumprod(np.append(1, 1 + drift / n)), [1.0]
    for factor in 1 + 2 * drift / n:
        second.append(1 + factor * second[-1])
    kept, position = walks.steps[1:], (walks.paths * walks.steps)[:, 1:]
    checks = [
        mean_check("mean of S(n)", first[-1], position[:, -1]),
        mean_check("mean of S(n)²", second[-1], position[:, -1] ** 2),
    ]
    curves = {"elephant": (position**2).mean(axis=0), "fair coin": kept}
    axes, exact = ("Spread of the walk", "step", "mean of S(n)²", "xy"), np.array(second)[kept - 1]
    return ScenarioEvidence(
        checks, lambda: _chart("Against the recursion.", kept, curves, *axes, [exact])
    )


def attention(
    slip: float = 0.1, widest: int = 64, *, runs: int, steps: int, seed: int
) -> ScenarioEvidence:
    """A wider attention window remembers the start for longer.

    Each ±1 symbol copies a random one of the last W, or with chance `slip` is a fair toss. The
    prompt fills the window with +1. Memory is the sum over time of the mean of Z.
    """
    check_count("widest", widest)
    slip = check_range("slip", slip, 0.001, 1)
    windows, checks = [2**k for k in range(int(np.log2(widest)) + 1)], []
    for window in windows:
        noise = long_memory.attention(window, slip=slip, prompt=[1] * window, values=SIGNS)
        horizon = min(steps, int(4 * window / slip) + 1)
        expected = [1.0] * window
        for _ in range(horizon - 1):
            expected.append((1 - slip) * sum(expected[-window:]) / window)
        totals = sample(noise, horizon, runs=runs, seed=seed + window).sum(axis=1)
        checks.append(
            mean_check(f"steps remembered, W = {window}", sum(expected[window - 1 :]), totals)
        )
    curves, exact = {"observed": [c.observed for c in checks]}, [c.predicted for c in checks]
    axes = "Memory of the prompt", "window W", "steps remembered", "xy"
    return ScenarioEvidence(
        checks, lambda: _chart("It grows in step with W.", windows, curves, *axes, [exact])
    )


def continual(
    alpha: float = 0.8, pull: float = 0.9, *, runs: int, steps: int, seed: int
) -> ScenarioEvidence:
    """Events weighted by α^τ fix the limit for good; weighted by α^(n − τ), they fade.

    Each ±1 symbol is an event, and the next has mean pull·(1 − α)·ξ. x is the running mean.
    """
    alpha, pull = check_range("alpha", alpha, 0.01, 0.99), check_range("pull", pull, 0, 0.99)

    def kernel(x: float, xi: float) -> np.ndarray:
        up = (1 + pull * (1 - alpha) * xi) / 2
        return np.array(((1 - up, up), (1 - up, up)))

    checks: list[Check] = []
    curves, exact = {}, []
    for name, forgets in (("early events rule", False), ("events fade", True)):
        noise = long_memory.event_weighted(
            kernel, SIGNS, alpha=alpha, forgets=forgets, values=SIGNS, start=1
        )
        paths = simulate(running_mean, noise, 0.0, runs=runs, steps=steps, seed=seed)
        # The kernel is linear in ξ, so the means follow the same recursion as the values.
        means, xi = [1.0], 0.0
        for n in range(steps - 1):
            xi = alpha * xi + means[-1] if forgets else xi + alpha**n * means[-1]
            means.append(pull * (1 - alpha) * xi)
        kept = paths.steps[1:]
        exact.append(np.cumsum(means)[kept - 1] / kept)
        curves[name] = paths.paths[:, 1:].mean(axis=0)
        checks.append(mean_check(f"mean x after a first +1, {name}", exact[-1][-1], paths.final))
    axes = "Memory of the first event", "step", "mean x", "x"
    return ScenarioEvidence(
        checks, lambda: _chart("Every run starts with +1.", kept, curves, *axes, exact)
    )
