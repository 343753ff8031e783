"""Stochastic approximation under noise with memory, after V. S. Borkar (arXiv 2603.21091)."""

from trainmem.sa.aggregation import policy_gradient, q_learning
from trainmem.sa.bridge import histories
from trainmem.sa.finite import hidden, higher_order, imprinted, markov, mixture
from trainmem.sa.frozen import mimic, settling_time
from trainmem.sa.gap import gradient_gap
from trainmem.sa.iteration import sample, simulate
from trainmem.sa.long_memory import attention, custom, elephant, event_weighted, polya_urn, replay
from trainmem.sa.minimizer import minimize
from trainmem.sa.prediction import compare, predict
from trainmem.sa.scenarios import scenario
from trainmem.sa.schedules import Schedule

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
