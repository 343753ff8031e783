import numpy as np
import pytest
from deeptime.markov import TransitionCountEstimator
from deeptime.markov.msm import MaximumLikelihoodMSM
from streams.known_chains import LAG_COPY, log_of, walk

from trainmem.streams.chain import Chain, long_run_variance, normalised
from trainmem.streams.mimic import fit_mimic


@pytest.mark.parametrize("seed", range(5))
def test_matrices_and_spectra_agree_with_deeptime(seed):
    rng = np.random.default_rng(seed)
    size = 3 + 3 * seed
    runs = [
        run[: 300 + 50 * i]
        for i, run in enumerate(walk(rng.dirichlet(np.ones(size), size), 4, 500, rng))
    ]
    counts = TransitionCountEstimator(1, "sliding").fit_fetch(runs)
    oracle = MaximumLikelihoodMSM(reversible=False).fit_fetch(counts)
    mimic = fit_mimic(log_of(runs))
    (closed,) = mimic.chain.classes
    np.testing.assert_array_equal(mimic.counts, counts.count_matrix)
    np.testing.assert_allclose(mimic.chain.matrix, oracle.transition_matrix)
    np.testing.assert_allclose(closed.stationary, oracle.stationary_distribution)
    assert closed.spectral_gap == pytest.approx(1 - abs(oracle.eigenvalues()[1]))


def test_classes_periods_and_absorption_agree_with_quantecon_and_matrix_powers():
    from quantecon import MarkovChain

    rng, periods = np.random.default_rng(0), set()
    for _ in range(60):
        weights = np.eye(9)[rng.integers(9, size=9)] + (rng.random((9, 9)) < 0.06) * rng.random(
            (9, 9)
        )
        chain = Chain(normalised(weights), ())
        oracle = MarkovChain(chain.matrix).recurrent_classes_indices
        assert [c.members.tolist() for c in chain.classes] == sorted(c.tolist() for c in oracle)
        far = np.linalg.matrix_power(chain.matrix, 2**20)
        for index, closed in enumerate(chain.classes):
            block = MarkovChain(chain.matrix[np.ix_(closed.members, closed.members)])
            assert closed.period == block.period
            assert closed.period == 1 or closed.spectral_gap == 0
            np.testing.assert_allclose(closed.stationary, block.stationary_distributions[0])
            np.testing.assert_allclose(
                chain.absorption[:, index], far[:, closed.members].sum(1), atol=1e-8
            )
            periods.add(closed.period)
    assert {1, 2, 3} <= periods


@pytest.mark.parametrize("e", [1e-3, 1e-9, 1e-17])
def test_a_tiny_leak_keeps_the_stationary_distribution_and_shows_as_nearly_closed(e):
    chain = Chain(np.array([[0.5 - e, 0.5, e], [0.5, 0.5 - e, e], [e, e, 1 - 2 * e]]), ())
    np.testing.assert_allclose(chain.classes[0].stationary, 1 / 3, rtol=1e-14)
    assert [members.tolist() for members, _ in chain.nearly_closed] == [[0, 1], [2]]
    assert [stay for _, stay in chain.nearly_closed] == pytest.approx([1 / e, 0.5 / e])


def test_a_slow_transient_state_is_absorbed_accurately():
    chain = Chain(np.array([[1, 1e-18, 3e-18], [0, 1, 0], [0, 0, 1]]), ())
    assert chain.absorption[0] == pytest.approx([0.25, 0.75])
    assert chain.nearly_closed[0][1] == pytest.approx(2.5e17)
    assert [closed.spectral_gap for closed in chain.classes] == [1, 1]


def test_the_pairs_of_the_lag_copy_chain():
    (closed,) = Chain(LAG_COPY, ()).classes
    assert 1 - closed.spectral_gap == pytest.approx(0.894427, abs=1e-6)
    assert long_run_variance(
        LAG_COPY, closed.stationary, np.array([-1, 1, -1, 1])
    ) == pytest.approx(9)


def test_a_state_seen_only_last_is_not_absorbing():
    found = fit_mimic(log_of(list("abababacd"))).chain.to_dict()
    assert [closed["states"] for closed in found["classes"]] == [["a", "b"]]
    assert found["unresolved"] == ["c", "d"]
    assert np.isnan(found["transition_matrix"][3]).all()
