"""False alarms, power and coverage. benchmarks/stream_calibration.py does more, for longer."""

from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
from scipy.stats import chi2_contingency
from streams.known_chains import KINDS, LAG_COPY, coins, lag_copy, log_of, read, walk

from trainmem.stats.long_run import cluster_error, series_error
from trainmem.streams import order as orders
from trainmem.streams.drift import drift_test
from trainmem.streams.error_bars import error_bars
from trainmem.streams.mimic import fit_mimic
from trainmem.streams.order import order_test
from trainmem.streams.sharing import sharing_test


def pearson(sequence):
    triples, total = Counter(zip(sequence, sequence[1:], sequence[2:], strict=False)), 0.0
    labels = sorted(set(sequence))
    for present in labels:
        table = np.array([[triples[a, present, c] for c in labels] for a in labels])
        table = table[table.any(axis=1)][:, table.any(axis=0)]
        total += chi2_contingency(table, correction=False).statistic if table.size else 0
    return total


def test_the_calibrated_p_matches_listing_every_sequence_with_the_same_counts():
    sequence = (0, 0, 1, 1, 0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0)
    everything = (sequence[:2] + middle + sequence[-2:] for middle in product((0, 1), repeat=12))
    peers = [s for s in everything if Counter(pairwise(s)) == Counter(pairwise(sequence))]
    exact = np.mean([pearson(peer) >= pearson(sequence) - 1e-9 for peer in peers])
    log = log_of(list(sequence))
    tests = [order_test(log, 1, np.random.default_rng(seed)) for seed in range(40)]
    assert tests[0].statistic == pytest.approx(pearson(sequence))
    assert np.mean([test.p_calibrated for test in tests]) == pytest.approx(exact, rel=0.06)


@pytest.mark.parametrize("kind", KINDS)
def test_false_alarms(kind):
    rng, ps = np.random.default_rng(1), []
    for _ in range(10):
        for runs in walk(KINDS[kind](rng), 30 * 6, 50, rng).reshape(30, 6, 50):
            log = log_of(runs)
            ps.append([order_test(log, 1, rng).p_calibrated, sharing_test(log, 1, rng).p])
    rates = np.mean(np.array(ps) <= 0.05, axis=0)
    assert rates.max() <= 0.08
    assert kind != "dense" or rates.min() >= 0.02


def test_calibration_mends_the_chi_squared_tail_on_a_sticky_chain():
    rng = np.random.default_rng(0)
    tests = [order_test(log_of(run), 1, rng) for run in walk(KINDS["sticky"](rng), 150, 1000, rng)]
    assert np.mean([test.p <= 0.05 for test in tests]) > 0.11
    assert np.mean([test.p_calibrated <= 0.05 for test in tests]) <= 0.08


def test_tables_stand_in_for_walks_on_long_logs(monkeypatch):
    rng = np.random.default_rng(0)
    logs = [log_of(run) for run in walk(KINDS["rare"](rng), 12, 2000, rng)]
    by_walks = [order_test(log, 1, rng).p_calibrated for log in logs]
    monkeypatch.setattr(orders, "WALK_ROWS", 100)
    assert [order_test(log, 1, rng).p_calibrated for log in logs] == pytest.approx(
        by_walks, abs=0.12
    )


def test_a_long_log_of_many_states_is_calibrated_on_all_its_rows():
    rng = np.random.default_rng(0)
    states = rng.integers(500, size=21_000)
    test = order_test(log_of(states), 1, rng)
    assert (test.steps_calibrated, test.enough_data) == (20_998, False)


def test_the_lag_copy_chain_is_found_at_200_steps():
    rng = np.random.default_rng(0)
    assert (
        np.mean(
            [order_test(log_of(r), 1, rng).p_calibrated <= 0.05 for r in lag_copy(60, 200, rng)]
        )
        >= 0.9
    )


def test_memory_passes_neither_for_drift_nor_for_different_runs():
    rng = np.random.default_rng(0)
    logs = [log_of(runs) for runs in lag_copy(500, 150, rng).reshape(100, 5, 150)]
    assert np.mean([drift_test(log, 2, rng).p <= 0.05 for log in logs]) <= 0.09
    assert np.mean([sharing_test(log, 2, rng).p <= 0.05 for log in logs]) <= 0.08


def test_drift_is_found_and_not_invented():
    rng = np.random.default_rng(0)
    steady = walk(KINDS["dense"](rng), 100, 600, rng)
    assert np.mean([drift_test(log_of(run), 1, rng).p <= 0.05 for run in steady]) <= 0.09
    assert drift_test(log_of(rng.random(600) < np.linspace(0.3, 0.7, 600)), 1, rng).p <= 0.01


def test_transition_intervals_cover():
    rng = np.random.default_rng(0)
    matrix = KINDS["dense"](rng)
    mimics = [fit_mimic(log_of(run)) for run in walk(matrix, 150, 300, rng)]
    assert 0.93 <= np.mean([(m.low <= matrix) & (matrix <= m.high) for m in mimics]) <= 0.97


def test_transition_intervals_widen_when_steps_are_not_independent():
    rng, plain, widened = np.random.default_rng(0), [], []
    for _ in range(150):
        log = log_of(coins(rng.choice([0.1, 0.9], 40), 100, rng))
        for blocks, hits in ((None, plain), (log.run_of_rows(), widened)):
            mimic = fit_mimic(log, 1, blocks)
            hits.append(mimic.low[0, 0] <= 0.82 <= mimic.high[0, 0])
    assert np.mean(plain) < 0.7 < 0.9 <= np.mean(widened)


def test_error_bars_cover_and_recover_the_known_widening():
    rng = np.random.default_rng(0)
    logs = [log_of(2 * run - 1) for run in walk(LAG_COPY, 200, 3000, rng) % 2]
    bars = [error_bars(log, fit_mimic(log).chain, False)[0] for log in logs]
    assert 0.91 <= np.mean([bar.low <= 0 <= bar.high for bar in bars]) <= 0.99
    assert np.median([bar.times_independent for bar in bars]) == pytest.approx(3, rel=0.05)
    assert np.median([bar.times_mimic for bar in bars]) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("runs", "steps"), [(3000, 8), (4, 20_000)])
def test_the_mimic_has_the_right_error_bar_when_the_stream_is_markov(runs, steps):
    log = log_of(walk([[0.9, 0.1], [0.1, 0.9]], runs, steps, np.random.default_rng(0)))
    lags = np.arange(1, steps)
    exact = np.sqrt(1 + 2 * ((1 - lags / steps) * 0.8**lags).sum())
    bar = error_bars(log, fit_mimic(log).chain, False)[0]
    assert bar.error_mimic / bar.error_independent == pytest.approx(exact, rel=0.03)
    assert bar.times_mimic == pytest.approx(1, abs=0.1)


def test_errors_of_independent_values_are_the_textbook_ones():
    values = np.random.default_rng(0).normal(size=1500)
    textbook = values.std(ddof=1) / np.sqrt(len(values))
    assert cluster_error(values, np.ones(len(values))) == pytest.approx((textbook, 1499))
    assert series_error(values)[0] == pytest.approx(textbook, rel=0.1)


def test_episodes_that_end_by_themselves_do_not_drift():
    rng, ps = np.random.default_rng(0), []
    for _ in range(25):
        paths = 3 + np.pad(rng.choice([-1, 1], (80, 300)), [(0, 0), (1, 0)]).cumsum(axis=1)
        log = log_of([path[: np.argmax(path % 6 == 0) + 1] for path in paths])
        ps.append(drift_test(log, 1, rng).p)
    assert np.mean(np.array(ps) <= 0.05) <= 0.12


def test_runs_that_differ_in_length_and_kernel_do_not_drift():
    rng = np.random.default_rng(0)
    log = log_of([rng.random(500) < 0.2, rng.random(2000) < 0.8])
    assert drift_test(log, 1, rng, runs_differ=True).p > 0.05 >= drift_test(log, 1, rng).p


def test_a_falling_loss_drifts_whatever_order_it_seems_to_have():
    rng = np.random.default_rng(0)
    loss = rng.gamma(8, size=(3, 1200)) / (20 + np.arange(1200))
    assert drift_test(read(loss, bins=4), 4, rng).p <= 0.01


def test_error_bars_cover_under_faint_slow_memory():
    rng, hits = np.random.default_rng(0), []
    chain = fit_mimic(log_of([0, 0, 1, 1, 0])).chain
    for _ in range(150):
        flips = (rng.random(5000) < 0.002).cumsum() + rng.integers(2)
        bar = error_bars(log_of(rng.random(5000) < 0.5 + 0.04 * (-1) ** flips), chain, False)[0]
        hits.append(bar.low <= 0.5 <= bar.high)
    assert 0.9 <= np.mean(hits) <= 0.99
