"""Regimes and memory of a series of vectors, on series whose answers are known."""

import numpy as np
import pytest
from scipy import stats

from trainmem.stats import regimes
from trainmem.stats.orders import buffer_order
from trainmem.stats.regimes import PooledSeries, Stretch, find_regimes


def pooled(values):
    series = PooledSeries(*values.shape)
    for step, vector in enumerate(values):
        series.add(step, vector)
    return series


def sources(lengths, which, rng, width=32):
    means = rng.normal(size=(max(which) + 1, width))
    return np.repeat(means[which], lengths, axis=0) + rng.normal(size=(sum(lengths), width))


@pytest.mark.parametrize("length", [12, 40, 300])
@pytest.mark.parametrize("width", [1, 32])
@pytest.mark.parametrize("freedom", [2, 100], ids=["heavy tails", "normal"])
def test_a_shuffled_series_seldom_has_a_second_regime(length, width, freedom):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(60, length, width)) * rng.standard_t(freedom, (60, length, 1))
    assert np.mean([len(find_regimes(pooled(values))) > 1 for values in draws]) <= 0.05


def test_stretches_are_found_with_their_recurrence():
    values = sources([90, 30, 120, 15, 45], [0, 1, 0, 2, 1], np.random.default_rng(0))
    values[50] *= 1000
    values[200] = np.nan
    expected = [(0, 90, 0), (90, 120, 1), (120, 240, 0), (240, 255, 2), (255, 300, 1)]
    assert find_regimes(pooled(values)) == expected


def test_a_series_without_noise():
    assert find_regimes(pooled(np.ones((40, 3)))) == [(0, 40, 0)]
    steps = pooled(np.repeat([[0.1], [0.7]], [13, 27], axis=0))
    assert find_regimes(steps) == [(0, 13, 0), (13, 40, 1)]
    assert steps.memory(find_regimes(steps))[0] == 0


def test_a_long_series_is_pooled_into_as_many_blocks(monkeypatch):
    monkeypatch.setattr(regimes, "MOST_BLOCKS", 100)
    series = pooled(sources([1210, 1790], [0, 1], np.random.default_rng(0)))
    first, second = stretches = find_regimes(series)
    assert series.sums.shape == (100, 32)
    assert abs(first.stop - 1210) <= 30 and second == Stretch(first.stop, 3000, 1)
    assert series.memory(stretches)[0] == pytest.approx(32, rel=0.05)


@pytest.mark.parametrize("blocks", [2000, 300])
def test_a_sticky_chain_is_one_regime_with_its_correlation_time(monkeypatch, blocks):
    monkeypatch.setattr(regimes, "MOST_BLOCKS", blocks)
    rng, leaves = np.random.default_rng(0), 0.1
    series = pooled(np.cumsum(rng.random((2000, 16)) < leaves, axis=0) % 2 * 2.0 - 1)
    (stretch,) = find_regimes(series)
    assert series.memory([stretch]) == pytest.approx((16, (1 - leaves) / leaves), rel=0.15)


def test_sources_that_take_turns_cancel():
    series = pooled(sources([1] * 400, [0, 1, 2, 3] * 100, np.random.default_rng(0)))
    (stretch,) = find_regimes(series)
    variance, time = series.memory([stretch])
    assert 32 < variance * time < 0.85 * variance  # the noise alone has 32


def test_a_buffer_gives_rows_as_a_loop_does():
    def by_hand(count, size, rng):
        held = list(range(size))
        for row in range(size, count):
            place = rng.integers(size)
            yield held[place]
            held[place] = row
        yield from rng.permutation(held)

    rng = np.random.default_rng(0)
    order = buffer_order(3000, 400, rng)
    assert sorted(order) == list(range(3000))
    delays = [np.arange(3000) - np.array(rows) for rows in (order, list(by_hand(3000, 400, rng)))]
    assert stats.ks_2samp(*delays).pvalue > 0.05 and delays[0].min() > -400
    assert buffer_order(5, 1, rng).tolist() == [0, 1, 2, 3, 4]
