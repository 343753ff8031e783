"""Stochastic approximation under noise with memory, after V. S. Borkar (arXiv 2603.21091)."""

from trainmem.sa.algorithms.aggregation import policy_gradient, q_learning
from trainmem.sa.algorithms.gap import gradient_gap
from trainmem.sa.algorithms.minimizer import minimize
from trainmem.sa.noise.bridge import histories
from trainmem.sa.noise.finite import hidden, higher_order, imprinted, markov, mixture
from trainmem.sa.noise.long_memory import (
    attention,
    custom,
    elephant,
    event_weighted,
    polya_urn,
    replay,
)
from trainmem.sa.scenarios import scenario
from trainmem.sa.simulation.iteration import sample, simulate
from trainmem.sa.simulation.schedules import Schedule
from trainmem.sa.theory.frozen import mimic, settling_time
from trainmem.sa.theory.prediction import compare, predict

__all__ = [
    "Schedule",
    "attention",
    "compare",
    "custom",
    "elephant",
    "event_weighted",
    "gradient_gap",
    "hidden",
    "higher_order",
    "histories",
    "imprinted",
    "markov",
    "mimic",
    "minimize",
    "mixture",
    "policy_gradient",
    "polya_urn",
    "predict",
    "q_learning",
    "replay",
    "sample",
    "scenario",
    "settling_time",
    "simulate",
]
