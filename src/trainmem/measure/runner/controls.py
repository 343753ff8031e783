"""The controls of every call: the probe read twice, and a placebo in which A′ is A."""

import time
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from trainmem.errors import InputError
from trainmem.learner.engine import Reading, groups
from trainmem.learner.loop import LoopEngine
from trainmem.learner.source import NEXT
from trainmem.measure.runner.measurement import Branches
from trainmem.measure.runner.noise import diagnose, rounding_limit
from trainmem.state.compare import identical, relative_distance
from trainmem.state.snapshot import State

Floor = dict[str, float]  # by metric
# One noisy pair is closer than the average pair over half of the time; the widest of six rarely is.
NOISY_BRANCHES = 6


def run_controls(run: Branches, path: Sequence[str]) -> tuple[dict[str, Any], State]:
    """The noise floors, their likely causes and some timings; and a state after training."""
    loop = run.engine
    assert isinstance(loop, LoopEngine)
    began = time.perf_counter()
    placebo_floor, trained = placebo(run, path)
    step_seconds = (time.perf_counter() - began) / (2 * sum(len(run.drawn[0][n]) for n in path))
    loop.frozen.check()
    if any(batch is NEXT for phase in run.drawn[0].values() for batch in phase):
        first_draws = run.drawn[0][path[0]].batches[0] is NEXT  # else training may have to fill it
        check_source(loop, loop.base if first_draws else trained)

    chunks = next(groups(loop.probe))
    began = time.perf_counter()
    other_seed = loop.read(loop.base, chunks, False, seed=1)
    share = sum(chunk.values for chunk in chunks) / sum(chunk.values for chunk in loop.probe)
    probe_seconds = (time.perf_counter() - began) / share
    probe_floor = _apart(loop, loop.first_reading, other_seed)

    faults, probe_noise, rounding = [], 0.0, 0.0
    if any(probe_floor.values()):
        once, twice = (loop.read(loop.base, chunks, False) for _ in range(2))
        probe_noise = _apart(loop, once, twice)[loop.metrics[0]]
        gap = max(relative_distance(once.rows, r.rows) or 0.0 for r in (twice, loop.first_reading))
        if probe_noise and gap <= rounding_limit(loop) / 10:
            rounding = gap
        else:
            unchanged = identical(loop.first_reading.rows, once.rows)
            faults.append(_probe_fault(loop, probe_noise > 0, unchanged))
    if any(placebo_floor.values()):
        more, _ = placebo(run, path, NOISY_BRANCHES)
        placebo_floor = {m: max(placebo_floor.get(m, 0.0), value) for m, value in more.items()}
        noise = diagnose(run, path)
        rounding = max(rounding, noise.size)
        if noise.cause != "rounding":
            faults.append(_placebo_fault(loop, probe_noise > 0, noise.cause))
    controls: dict[str, Any] = {"probe": probe_floor, "placebo": placebo_floor, "faults": faults}
    controls["rounding"] = rounding
    seconds = {"step_seconds": step_seconds, "probe_seconds": probe_seconds}
    return {**controls, "probe_noise": probe_noise, **seconds}, trained


def check_source(loop: LoopEngine, state: State) -> None:
    """A source that starts again when it is restored would repeat its first batch."""
    try:
        straight = loop.batch_after(state, 2)
    except (InputError, LookupError):  # it has no two more to give
        return
    loop.batch_after(state, 1)
    if not identical(straight, loop.batch_after(loop.capture(0), 1, first=1)):
        raise InputError(
            f"The Learner's data ({type(loop.learner.data).__name__}) gives another batch after "
            "its state is saved and loaded; give it a state_dict that holds its whole position, "
            "with its random generator, and let iteration go on from there."
        )


def placebo(run: Branches, path: Sequence[str], branches: int = 2) -> tuple[Floor, State]:
    """The largest distance between branches that are given the same of everything."""
    floor = dict.fromkeys(run.engine.metrics, 0.0)
    states = [run.start] * branches
    for name in path:
        # One call each, for within one an engine would notice that it can share the work.
        states = [run.train([state], name)[0] for state in states]
        pairs = [(x, y) for x, y in combinations(states, 2) if x.differences(y)]
        if pairs:
            for apart in run.engine.compare(pairs, losses=True):
                if "loss" in apart:
                    apart["loss"] = np.abs(apart["loss"] - apart.pop("loss_prime"))
                for metric, values in apart.items():
                    floor[metric] = max(floor.get(metric, 0.0), float(np.nan_to_num(values).max()))
    return floor, states[0]


def _apart(loop: LoopEngine, first: Reading, second: Reading) -> Floor:
    if identical(first.rows, second.rows):
        return dict.fromkeys(loop.metrics, 0.0)
    (sums,) = loop.reduce({0: first, 1: second}, [(0, 1)])
    return {m: float(sums[m].nan_to_num(posinf=0)[0]) / first.rows.shape[1] for m in loop.metrics}


def _kernels(loop: LoopEngine) -> str:
    odds = "less likely" if loop.device.type == "cpu" else "as likely"
    cure = "torch.use_deterministic_algorithms(True) rules them out"
    return f"Nondeterministic kernels are {odds}; {cure}."


def _probe_fault(loop: LoopEngine, unseeded: bool, same_as_before_training: bool) -> str:
    start = "The probe, evaluated twice on one model, gave different predictions."
    if unseeded:
        return (
            f"{start} The likely cause is a random probe transform with a generator of its own, "
            f"or state outside the Learner that predict changes. {_kernels(loop)}"
        )
    if same_as_before_training:
        return (
            f"{start} Predicting draws random numbers: look for a random probe transform in "
            "predict, or dropout that stays on in eval mode."
        )
    return (
        f"{start} predict reads state outside the Learner that training changes"
        f"{_hand_over(loop, 'average= or extras=')}."
    )


def _hand_over(loop: LoopEngine, keywords: str = "extras=") -> str:
    return "" if loop.is_from_command else f"; hand it over as {keywords}"


def _placebo_fault(loop: LoopEngine, noisy_probe: bool, cause: str) -> str:
    start = f"The placebo (A′ = A) did not give 0{', beyond the noisy probe' * noisy_probe}."
    if cause == "update":
        names = " or ".join(type(optimizer).__name__ for optimizer in loop.learner.optimizers)
        return (
            f"{start} Equal gradients gave unequal states, so {names} or the step keeps state "
            f"outside the Learner, which snapshots miss{_hand_over(loop)}."
        )
    return (
        f"{start} The likely cause is state outside the Learner, such as a counter, a list or a "
        f"random generator that the step uses{_hand_over(loop)}. {_kernels(loop)}"
    )
