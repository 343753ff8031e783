"""The causal breaks: which two states enter the common phase under each condition."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainmem.errors import InputError, check_choice
from trainmem.learner.engine import Figures, Pair
from trainmem.measure.runner.measurement import Branches
from trainmem.report.text import listed
from trainmem.state.carriers import CARRIERS, Key, check_slots, select
from trainmem.state.snapshot import State

CONDITIONS = ("carry", "reset", "equalize", "transplant")
_MAY_HIDE = tuple(carrier for carrier in CARRIERS if carrier not in ("weights", "buffers"))


def as_conditions(given: str | Iterable[str]) -> tuple[str, ...]:
    conditions = tuple(dict.fromkeys([given] if isinstance(given, str) else given))
    for condition in conditions or ("",):
        check_choice("condition", condition, CONDITIONS)
    return conditions


def label(key: Key) -> str:
    """The carrier, and for the user's own objects their name."""
    return f"other.{key.owner}" if key.carrier == "other" else key.carrier


def hidden_keys(
    run: Branches, first: State, second: State, named: Sequence[str] | None
) -> list[Key]:
    """Where the two states differ out of the probe's sight, or within the carriers named."""
    differing = State(first.only(named or _MAY_HIDE)).differences(
        State(second.only(named or _MAY_HIDE))
    )
    if named:
        check_slots({**first, **second}, named)
        return differing
    # A prediction may read an average or the user's own state, and only a trial can tell.
    candidates: dict[str, list[Key]] = {}
    for key in differing:
        if key.carrier in ("average", "other"):
            candidates.setdefault(label(key), []).append(key)
    visible = {key for name in _seen(run, first, second, candidates) for key in candidates[name]}
    return [key for key in differing if key not in visible]


def entering(
    run: Branches,
    a: State,
    a_prime: State,
    conditions: Sequence[str],
    hidden: Sequence[Key],
    reset: Sequence[str],
) -> dict[str, Pair]:
    def pair(condition: str) -> Pair:
        if condition == "reset":
            return run.engine.reset(a, reset), run.engine.reset(a_prime, reset)
        if condition == "equalize":
            return a, a_prime.take_keys(hidden, source=a)
        if condition == "transplant":
            return a, a.take_keys(hidden, source=a_prime)
        return a, a_prime

    return {condition: pair(condition) for condition in conditions}


def check_transplant(run: Branches, pair: Pair, distances: Figures) -> None:
    """Only if the two start alike is what follows caused by hidden state."""
    if run.probe_noise or not _above_noise(run, distances):
        return
    differing = pair[0].differences(pair[1])
    carriers = {c: keys for c in CARRIERS if (keys := select(differing, c))}
    raise InputError(
        f"Transplanting {listed(_seen(run, *pair, carriers) or carriers)} changes the "
        "predictions before B starts, so it is not hidden state; make predict independent of "
        "it, or name only what is hidden in hidden=."
    )


def _seen(run: Branches, first: State, second: State, groups: dict[str, list[Key]]) -> list[str]:
    if not groups:
        return []
    pairs = [(first, first.take_keys(keys, source=second)) for keys in groups.values()]
    distances = run.engine.compare(pairs)
    return [name for name, d in zip(groups, distances, strict=True) if _above_noise(run, d)]


def _above_noise(run: Branches, distances: Figures) -> bool:
    rounding = 0.0 if run.engine.learner.device.type == "cpu" else 1e-6
    return bool(np.any(distances[run.engine.metrics[0]] > max(rounding, 3 * run.probe_noise)))
