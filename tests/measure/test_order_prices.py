"""The verdicts on orders and the search for a buffer, on made-up losses."""

import math

import numpy as np
import pandas as pd
import pytest

from trainmem.measure.order.prices import (
    HELD_OUT,
    LOSSES,
    REGIME_MIMIC,
    RESHUFFLED,
    SCRIPT,
    Prices,
    buffer_name,
    buffer_sizes,
    next_order,
)

SIZES = buffer_sizes(25_600, 32)


def searched(costs, spread, seed=0, *, is_independent=False, margin=None, sizes=SIZES):
    rng, orders, losses = np.random.default_rng(seed), [], []
    order = SCRIPT
    while order:
        orders.append(order)
        losses.append(2 + costs.get(order, 0) + spread * rng.normal())
        if len(orders) == 1:
            order = RESHUFFLED
            continue
        repeats = [orders[:at].count(name) for at, name in enumerate(orders)]
        where = {"order": orders, "repeat": repeats, "step": 1, "rows": HELD_OUT}
        prices = Prices(pd.DataFrame(where | dict.fromkeys(LOSSES, losses)), is_independent, margin)
        order = next_order(prices, sizes, 3, None)
    return prices, orders


def test_the_smallest_harmless_buffer_takes_few_passes():
    costs = {SCRIPT: 1, REGIME_MIMIC: 1} | {buffer_name(s): 0.3 for s in SIZES if s < 3000}
    prices, orders = searched(costs, 0.002)
    assert SIZES[-4:] == [3200, 6400, 13_000, 20_000]
    assert (prices.effect(SCRIPT), prices.smallest_harmless(SIZES)) == ("harmful", 3200)
    assert len(orders) <= 16


def test_long_memory_is_what_the_mimic_does_not_cost():
    assert searched({SCRIPT: 1, REGIME_MIMIC: 1}, 0.05, sizes=[])[0].long_memory is None
    prices, _ = searched({SCRIPT: 1, REGIME_MIMIC: 0.3}, 0.01, sizes=[])
    assert prices.long_memory == pytest.approx(0.7, abs=0.03)


def test_one_orders_luck_is_no_cost_but_only_if_its_gradients_are_uncorrelated():
    lucky = [searched({}, 0.1, seed, is_independent=True) for seed in range(40)]
    assert np.mean([prices.effect(SCRIPT) == "harmless" for prices, _ in lucky]) >= 0.95
    assert np.median([len(orders) for _, orders in lucky]) == 5
    assert searched({}, 0.1, sizes=[])[0].effect(SCRIPT) == "unclear"
    assert searched({SCRIPT: 2}, 0.1, is_independent=True)[0].effect(SCRIPT) == "harmful"


@pytest.mark.slow
def test_a_buffer_that_costs_just_over_the_margin_is_seldom_advised():
    costs = {SCRIPT: 1, buffer_name(100): 0.021}
    runs = [searched(costs, 0.015, seed, margin=0.02, sizes=[100])[0] for seed in range(200)]
    assert np.mean([prices.smallest_harmless([100]) is not None for prices in runs]) <= 0.05


def test_an_order_that_diverges_is_harmful_unless_the_reshuffles_do_too():
    assert searched({SCRIPT: math.nan}, 0.01)[0].effect(SCRIPT) == "harmful"
    assert searched({SCRIPT: math.nan, RESHUFFLED: math.nan}, 0.01)[0].effect(SCRIPT) == "unclear"
