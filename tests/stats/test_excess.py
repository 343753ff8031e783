"""The decision on an excess loss, and the statistics of an order."""

from collections import Counter
from itertools import pairwise, permutations

import numpy as np
import pytest
from scipy import signal, stats

from trainmem.stats.excess import Excess, default_margin, recovery
from trainmem.stats.intervals import welch_interval
from trainmem.stats.orders import correlation_time, markov_order

NO_PARTS = np.empty((0, 1))


@pytest.mark.parametrize(("memory", "least"), [(0.0, 0.005), (0.98, 0.008)])
def test_a_peak_on_the_margin_is_rarely_called_harmful(memory, least):
    noise = signal.lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(600, 8, 200)))
    curves = [Excess(100 + units[:, 100:], NO_PARTS) for units in noise]
    assert least <= np.mean([each.effect(100) == "harmful" for each in curves]) <= 0.04
    assert np.mean([(each.interval()[0] > 100).any() for each in curves]) > 0.1


def test_a_blow_up_in_some_repeats_does_not_hide_the_harm():
    excess = Excess(np.array([[5.0], [6], [1e9], [7], [8], [5]]), NO_PARTS)
    assert excess.interval()[0] < 0 and excess.effect(1) == "harmful"


def test_what_would_settle_it_names_the_error_that_dominates():
    wide, narrow = (size * np.linspace(-1, 1, 16)[:, None] for size in (5, 0.01))
    assert Excess(wide, narrow).settled_by(1) == (4, 1)
    assert Excess(narrow, wide).settled_by(1) == (1, 4)
    assert Excess(1 + wide, narrow).settled_by(1) is None


def test_recovery_and_the_default_margin():
    steps = np.array([1, 2, 5, 9])
    found = [recovery(steps, np.array(e), 1) for e in ([0] * 4, [0, 2, 0, 1], [0, 0, 0, np.inf])]
    assert found == [0, 5, np.inf]
    assert default_margin([np.array([[1.0], [3]]), np.array([[11.0], [13]])]) == 2**0.5
    assert default_margin([np.full((2, 3), -5.0)]) == 0.05


def test_welch_matches_scipy():
    first, second = [1, 2, 4.0], [0, 5, 9, 2.0]
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert welch_interval(first, second)[1:3] == pytest.approx(tuple(expected))


def test_a_mimic_is_uniform_over_the_orders_with_the_same_transitions():
    labels, rng = np.array([5, 5, 7, 9, 5, 7, 7, 9]), np.random.default_rng(0)
    wanted = Counter(pairwise(labels))
    valid = {p for p in set(permutations(labels)) if Counter(pairwise(p)) == wanted}
    orders = [markov_order(labels, rng) for _ in range(600)]
    drawn = Counter(tuple(labels[order]) for order in orders)
    assert all(sorted(order) == list(range(8)) for order in orders)
    assert set(drawn) == valid and stats.chisquare(list(drawn.values())).pvalue > 0.01


@pytest.mark.parametrize("memory", [0, 0.8])
def test_the_correlation_time_of_an_autoregression(memory):
    series = signal.lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(40, 3000))).T
    assert correlation_time(3 + series) == pytest.approx((1 + memory) / (1 - memory), rel=0.1)
