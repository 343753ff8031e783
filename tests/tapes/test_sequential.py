"""Repeats go on until a verdict is settled, and the intervals hold wherever they stop."""

from types import SimpleNamespace

import numpy as np
import pytest

from trainmem.measure.runner import sequential
from trainmem.stats.intervals import t_interval


def stopped(draws, budget=1e9, level=None):
    def result_with(count, analysis):
        estimate = t_interval(draws[:count], level or analysis["level"])
        is_open, manifest = estimate.low < 0 < estimate.high, {"analysis": {}}
        return SimpleNamespace(count=count, is_open=is_open, at=estimate, manifest=manifest)

    return sequential.until_settled(result_with, 0, budget)


@pytest.mark.parametrize("mean", [0.0, 0.3])
def test_intervals_cover_under_the_stopping_rule(mean):
    runs = np.random.default_rng(0).normal(mean, 1, (1500, 128))
    missed = [not (found := stopped(draws).at).low <= mean <= found.high for draws in runs]
    assert np.mean(missed) <= 0.05


def test_plain_intervals_would_not():
    runs = np.random.default_rng(0).normal(0, 1, (500, 128))
    assert np.mean([not stopped(draws, level=0.95).is_open for draws in runs]) > 0.1


def test_a_clear_effect_stops_early_and_the_budget_stops_the_rest(monkeypatch):
    noise = np.resize([-1.0, 1.0], 128)
    assert (stopped(noise + 5).count, stopped(noise).count) == (8, 128)
    clock = iter([0, 4, 8, 16])  # a second for each repeat
    monkeypatch.setattr(sequential.time, "monotonic", lambda: next(clock, 16))
    short = stopped(noise, budget=20)
    assert (short.count, short.manifest["analysis"]) == (20, {"budget_ended": True})
