import numpy as np
import pytest
from scipy import stats

from trainmem import InputError, sa
from trainmem.sa.scenarios.limits import coin, lag_two, running_mean


def frequencies(paths, order):
    counts = np.zeros((paths.max() + 1,) * (order + 1))
    words = np.lib.stride_tricks.sliding_window_view(paths, order + 1, axis=1)
    np.add.at(counts, tuple(words.reshape(-1, order + 1).T), 1)
    return counts / counts.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("order", [1, 2])
def test_draws_follow_the_kernel(order):
    kernel = np.random.default_rng(0).dirichlet(np.ones(4), (4,) * order)
    kernel[0] = [0.5, 0, 0.2, 0.3]
    found = frequencies(sa.sample(sa.higher_order(kernel), 400_000), order)
    np.testing.assert_allclose(found, kernel, atol=0.025)
    assert not found[0, ..., 1].any()


def test_a_kernel_is_read_at_the_frozen_x():
    noise = sa.mixture(
        lambda x: np.array([[[1 - x, x]] * 2, [[0.0, 1.0]] * 2]), [0.5, 0.5], states=2
    )
    means = sa.sample(noise, 400, runs=20, x=0.25).mean(axis=1)
    assert means[means < 0.9].mean() == pytest.approx(0.25, abs=0.03)
    assert (means > 0.99).any()


def test_exact_mimics():
    pooled = sa.mimic(sa.mixture([coin(0.1), coin(0.9)]))
    np.testing.assert_allclose(pooled.kernel, [[0.82, 0.18], [0.18, 0.82]])
    for copy in (0.9, 1.0):
        np.testing.assert_allclose(sa.mimic(sa.higher_order(lag_two(copy))).kernel, 0.5)
    lagged = sa.higher_order(lag_two(0.9))
    assert sa.mimic(lagged).chain.classes[0].spectral_gap == pytest.approx(1)
    assert 1 - sa.mimic(lagged, order=2).chain.classes[0].spectral_gap == pytest.approx(0.894427)
    absorbing = np.array([[0.5, 0.2, 0.3], [0, 1, 0], [0, 0, 1]])
    np.testing.assert_allclose(sa.mimic(sa.markov(absorbing)).kernel, absorbing)
    np.testing.assert_allclose(
        sa.mimic(sa.polya_urn()).kernel, [[2 / 3, 1 / 3], [1 / 3, 2 / 3]], atol=1e-4
    )


@pytest.mark.parametrize("shows", [[0, 0, 1], [coin(0.1), coin(0.5), coin(0.8)]])
def test_the_mimic_of_a_hidden_chain_matches_its_paths(shows):
    noise = sa.hidden(np.random.default_rng(1).dirichlet(np.ones(3), 3), shows)
    np.testing.assert_allclose(
        frequencies(sa.sample(noise, 300_000), 2), sa.mimic(noise, order=2).kernel, atol=0.015
    )


def test_an_imprint_chooses_the_kernel():
    kernels = [[coin(p)] * 2 for p in (0.5, 0.0, 1.0)]
    paths = sa.sample(sa.imprinted(kernels, lambda z: 1 + (z == (1, 0)), length=2), 6, runs=60)
    chosen = (paths[:, :2] == [1, 0]).all(axis=1)
    assert chosen.any() and (paths[:, 2:] == chosen[:, None]).all()


def test_the_urn_has_a_uniform_limit():
    ends = sa.simulate(running_mean, sa.polya_urn(), 0.0, runs=1000, steps=2000).final
    assert stats.kstest(ends, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("p", "first", "second"),
    [
        (0.6, 1.7122586624, 14.8018799275),
        (0.75, 3.5239410400, 29.2896825397),
        (0.9, 6.7209798656, 61.1119982592),
    ],
)
def test_elephant_moments(p, first, second):
    checks = sa.scenario("elephant", p=p, steps=10, runs=100_000).to_dict()["checks"]
    assert [check["predicted"] for check in checks] == pytest.approx([first, second], abs=1e-9)
    assert [check["observed"] for check in checks] == pytest.approx([first, second], rel=0.02)


@pytest.mark.parametrize(
    ("p", "growth"), [(0.5, 10), (0.6, 10), (0.75, 10 * 4 / 3), (0.9, 10**1.6)]
)
def test_elephant_regimes(p, growth):
    runs = sa.simulate(running_mean, sa.elephant(p), 0.0, runs=2000, steps=10_000, keep=[1000])
    early, late = (runs.paths * runs.steps).var(axis=0)[1:]
    assert late / early == pytest.approx(growth, rel=0.12)
    assert p > 0.7 or late == pytest.approx(10_000 / (3 - 4 * p), rel=0.1)


@pytest.mark.parametrize(("window", "votes"), [(2, [1, 3]), (3, [2, 3]), (None, [2, 6])])
def test_attention_is_a_softmax_vote_of_its_window(window, votes):
    noise = sa.attention(window, scores=np.log([[1, 1], [1, 3]]), slip=0.1, prompt=[1, 0, 0, 1])
    following = sa.sample(noise, 2, runs=40_000)[:, 1]
    assert following.mean() == pytest.approx(0.05 + 0.9 * votes[1] / sum(votes), abs=0.01)


@pytest.mark.parametrize("forgets", [False, True])
def test_event_weights_follow_their_definition(forgets):
    seen = []

    def kernel(x, xi):
        seen.append(xi)
        return np.full((3, 3), 1 / 3)

    z = sa.sample(sa.event_weighted(kernel, [0, 1, -2], alpha=0.7, forgets=forgets), 20)[0]
    marks, times = np.array([0, 1, -2])[z], np.arange(20)
    weights = np.tril(0.7 ** (times[:, None] - times if forgets else np.tile(times, (20, 1))))
    np.testing.assert_allclose(seen, weights @ marks, atol=1e-12)


def test_settling_time_is_the_true_noises_not_the_mimics():
    assert sa.settling_time(sa.markov([coin(0.1), coin(0.9)])) == np.ceil(
        np.log(0.02) / np.log(0.8)
    )
    lagged = sa.higher_order(lag_two(0.9))
    assert sa.settling_time(sa.mimic(lagged).noise) == 1
    assert 35 <= sa.settling_time(lagged) <= 45
    autoregression = sa.custom(lambda z, x, memory, rng: 0.9 * z + rng.normal(), 0.0)
    assert sa.settling_time(autoregression) == pytest.approx(np.log(0.01) / np.log(0.9), rel=0.25)
    with pytest.raises(InputError, match="does not settle"):
        sa.settling_time(sa.markov([coin(1e-7), coin(1 - 1e-7)]))


def test_noise_chooses_the_batches_of_a_history():
    draw = sa.histories(sa.mixture([coin(0), coin(1)]), ["tails", "heads"], k=4, b_steps=2)
    histories = [draw(np.random.default_rng(seed)) for seed in range(20)]
    assert {tuple(map(len, history)) for history in histories} == {(4, 4, 2)}
    assert {len(set(phase)) for history in histories for phase in history} == {1}
    assert {a == a_prime for a, a_prime, _ in histories} == {True, False}
    assert draw(np.random.default_rng(0)) == histories[0]
    logged = sa.histories(sa.replay([[1, 2], [3, 4]]), lambda z, rng: z, k=2)
    assert sorted(logged(np.random.default_rng(0))[:2]) == [[1, 2], [3, 4]]
