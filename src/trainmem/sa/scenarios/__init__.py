"""Named scenarios: one small experiment for each idea, with what theory predicts for it."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from trainmem.errors import InputError, TrainmemWarning, check_choice
from trainmem.sa.scenarios import learning, limits, memory
from trainmem.sa.scenarios.outcome import ScenarioEvidence, ScenarioResult
from trainmem.sa.simulation.iteration import check_sizes

# Each scenario with its default runs and steps.
_TABLE: list[tuple[Callable[..., ScenarioEvidence], int, int]] = [
    (limits.classes, 400, 10_000),
    (limits.mixture, 400, 10_000),
    (limits.echo, 400, 10_000),
    (limits.hidden, 400, 10_000),
    (limits.imprint, 400, 10_000),
    (limits.urn, 400, 10_000),
    (limits.replay, 60, 4000),
    (limits.feedback, 200, 20_000),
    (limits.splitting, 200, 20_000),
    (limits.bottleneck, 400, 10_000),
    (limits.wells, 400, 20_000),
    (limits.cycle, 200, 50_000),
    (limits.divergence, 200, 10_000),
    (memory.error_bar, 2000, 5000),
    (memory.higher_order, 100, 10_000),
    (memory.elephant, 2000, 5000),
    (memory.attention, 2000, 5000),
    (memory.continual, 400, 10_000),
    (learning.gradient_gap, 200, 10_000),
    (learning.settling, 4, 800),
    (learning.estimators, 4, 1200),
    (learning.q_learning, 20, 100_000),
    (learning.policy_gradient, 20, 200_000),
]
_SCENARIOS = {entry[0].__name__.replace("_", "-"): entry for entry in _TABLE}


def catalogue() -> list[dict[str, Any]]:
    """Each scenario's name, idea and default parameters."""
    return [
        {"name": name, "idea": _idea(name).partition("\n")[0], "parameters": _defaults(name)}
        for name in _SCENARIOS
    ]


def _idea(name: str) -> str:
    return inspect.getdoc(_SCENARIOS[name][0]) or name


def _defaults(name: str) -> dict[str, Any]:
    function, runs, steps = _SCENARIOS[name]
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return defaults | {"runs": runs, "steps": steps, "seed": 0}


def scenario(name: str, /, **parameters: Any) -> ScenarioResult:
    """Run one of the experiments that `trainmem simulate` lists.

    Args:
        name: The scenario's name.
        **parameters: New values for `runs`, `steps`, `seed` or the scenario's own parameters.

    Returns:
        A result whose `frame` has each predicted value beside the observed one.

    Example:
        >>> from trainmem import sa
        >>> outcome = sa.scenario("higher-order", runs=4, steps=200)
        >>> outcome.frame.predicted.abs().round(2).tolist()
        [0.8, 0.0, 0.8]
    """
    check_choice("scenario", name, _SCENARIOS)
    settings = _defaults(name)
    for key, given in parameters.items():
        check_choice(f"parameter of {name}", key, settings)
        settings[key] = _number(key, given, type(settings[key]))
    check_sizes(settings["runs"], settings["steps"], settings["seed"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainmemWarning)
        evidence = _SCENARIOS[name][0](**settings)
    cautions = [str(w.message) for w in caught if issubclass(w.category, TrainmemWarning)]
    return ScenarioResult(name, _idea(name), settings, evidence, list(dict.fromkeys(cautions)))


def _number(name: str, given: Any, kind: type) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError):
        number = float("nan")
    if not abs(number) < float("inf") or (kind is int and not number.is_integer()):
        wanted = "whole number" if kind is int else "number"
        raise InputError(f"{name} must be a {wanted}, not {given!r}.")
    return kind(number)
