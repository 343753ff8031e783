"""The questions of `trainmem measure`, each as a measurement on recorded updates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainmem.launch.plans import Question
from trainmem.measure.attribution.run import Attribution
from trainmem.measure.backflow.run import Backflow
from trainmem.measure.curve.run import MemoryCurve
from trainmem.measure.impact.run import Impact
from trainmem.measure.order.run import OrderCost
from trainmem.measure.reading.registry import RESULTS
from trainmem.measure.results.report import Unmeasured
from trainmem.measure.results.result import checked_analysis, checked_margin
from trainmem.measure.runner.description import versions
from trainmem.measure.runner.driver import measure
from trainmem.measure.runner.measurement import Histories, Measurement
from trainmem.measure.runner.sequential import FEWEST
from trainmem.measure.spike.run import spike
from trainmem.measure.tapes.captured import Captured
from trainmem.state.ranks import rank_and_count

_HISTORY = 3  # updates in A, in A′ and in B, as in the published protocol
_POINTS = 12  # readings of the probe along a branch; each costs about three updates


def answer(question: Question, captured: Captured) -> None:
    """Write the run folder."""
    name = question.name.replace("-", "_")
    if captured.verdict.faithful == "no":
        manifest = {
            "measurement": name,
            "capture": captured.learner.capture,
            "versions": versions(),
        }
        if not rank_and_count()[0]:
            Unmeasured(pd.DataFrame({"repeat": []}), manifest).save(Path(question.out))
        return
    if name == "spike":
        spike(captured.learner, captured.updates, captured.probe, out=question.out)
        return
    prices = name in ("impact", "order_cost")
    measure(
        RESULTS[name],
        _measurement(name, captured.updates),
        captured.learner,
        captured.probe,
        seeds=None,
        repeats=question.repeats or FEWEST,
        engine="loop",
        out=question.out,
        analysis=checked_margin(question.margin)
        if prices
        else checked_analysis("t", question.margin),
        budget=None if question.repeats else question.budget,
    )


def _measurement(name: str, updates: Sequence[Any]) -> Measurement:
    def shuffled(rng: np.random.Generator) -> list[Any]:
        return [updates[index] for index in rng.permutation(len(updates))]

    def histories(horizon: int) -> Histories:
        size = min(_HISTORY, len(updates) // 3)

        def recorded_updates(rng: np.random.Generator) -> tuple[list[Any], ...]:
            drawn = shuffled(rng)
            return drawn[:size], drawn[size : 2 * size], drawn[2 * size :][:horizon]

        return recorded_updates

    if name == "impact":
        return Impact(shuffled, points=_POINTS)
    if name == "order_cost":
        return OrderCost(lambda rng: {"the script's order": updates}, True, None, _POINTS)
    if name == "memory_curve":
        return MemoryCurve(histories(len(updates)))
    return (Backflow if name == "backflow" else Attribution)(histories(_HISTORY))
