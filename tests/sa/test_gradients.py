import numpy as np
import pytest
from scipy import optimize

from trainmem import InputError, TrainmemWarning, sa
from trainmem.sa.algorithms import estimators
from trainmem.sa.scenarios.learning import responsive, tilted_loss


def draws(estimator, function, x, delta, count):
    rng = np.random.default_rng(0)
    return np.array(
        [estimator(lambda d: function(x + d), len(x), delta, rng) for _ in range(count)]
    )


def test_one_point_on_the_fourth_power():
    x = np.array([0.3, -0.4])
    found = draws(estimators.one_point, lambda y: (y**2).sum(axis=1) ** 2, x, 0.8, 30_000)
    assert found.mean(axis=0) == pytest.approx(4 * (x @ x + 0.8**2) * x, abs=0.04)


def test_estimators_on_a_linear_function():
    b = np.array([1.0, -2.0, 3.0])
    found = draws(estimators.spsa, lambda y: y @ b, np.ones(3), 0.1, 10_000)
    assert found.mean(axis=0) == pytest.approx(b, abs=0.12)
    assert found.var(axis=0) == pytest.approx(b @ b - b**2, rel=0.04)
    for exact in (estimators.kiefer_wolfowitz, estimators.gradient_learning):
        np.testing.assert_allclose(
            draws(exact, lambda y: y @ b, np.ones(3), 0.1, 1)[0], b, rtol=1e-3
        )


@pytest.mark.parametrize("method", estimators.ESTIMATORS)
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_a_plain_function_agrees_with_scipy(method, scale):
    def bowl(x, centre):
        return 7 + scale * ((x - centre) ** 2 @ [1, 2, 3] + x[0] * x[1])

    centre = np.array([1.0, -2.0, 0.5])
    found = sa.minimize(bowl, np.zeros(3), args=(centre,), method=method)
    best = optimize.minimize(bowl, np.zeros(3), args=(centre,), method="Nelder-Mead", tol=1e-10)
    assert found.x == pytest.approx(best.x, abs=0.005)
    assert found.success


def test_bounds_are_never_crossed():
    def bowl(x):
        assert x.min() >= 0
        return ((x - [-1, 0.03]) ** 2).sum()

    exact = sa.minimize(bowl, [1, 1], bounds=[(0, None)] * 2, method="kiefer-wolfowitz")
    assert exact.x == pytest.approx([0, 0.03], abs=1e-4)
    # The slope against the bound is noise to SPSA's other coordinate, and `spread` shows it.
    rough = sa.minimize(bowl, [1, 1], bounds=optimize.Bounds(0, np.inf))
    assert (abs(rough.x - exact.x) <= 2 * rough.spread).all()


def test_an_unfinished_search_is_not_a_success():
    found = sa.minimize(optimize.rosen, [-1.2, 1], method="kiefer-wolfowitz", maxiter=200)
    assert not found.success and "maxiter" in found.message
    with pytest.raises(InputError, match="finite"):
        sa.minimize(lambda x: np.nan, 0.0)


def test_too_short_a_settling_time_is_pointed_out():
    with pytest.warns(TrainmemWarning, match="at least 13 steps"):
        found = sa.minimize(
            tilted_loss, 0.0, noise=responsive(0.8), settle=1, delta=0.4, maxiter=4000
        )
    assert found.x == pytest.approx(0.1, abs=0.05)


def test_the_gradient_gap_and_its_interval():
    noise = responsive(0.5)
    gaps = [
        sa.gradient_gap(tilted_loss, noise, 0.2, delta=0.2, steps=40, runs=12, settle=12, seed=s)
        for s in range(60)
    ]
    assert gaps[0].exact == pytest.approx(-0.5)
    assert gaps[0].mean_gradient == pytest.approx(0.2)
    assert np.mean([gap.low <= -0.5 <= gap.high for gap in gaps]) >= 0.88
    assert "No gap" in str(
        sa.gradient_gap(lambda x, z: z * x @ x, sa.markov([0.5, 0.5]), [1, 2], steps=100)
    )


def test_q_learning_finds_the_mimics_values():
    found = sa.q_learning(np.roll(np.eye(3), 1, axis=1), [0, 0, 1], [0, 0, 1], discount=0.5, runs=2)
    assert found.predicted.ravel() == pytest.approx([0.4, 1.2])
    assert found.true.ravel() == pytest.approx([2 / 7, 4 / 7, 8 / 7])
    assert found.observed.ravel() == pytest.approx([0.4, 1.2], abs=0.002)


@pytest.mark.parametrize("features", [[0, 1, 2], [0, 1, 1]])
def test_the_mimic_is_the_truth_only_without_aggregation(features):
    rng = np.random.default_rng(0)
    process = rng.dirichlet(np.full(3, 0.5), (3, 2)), 2 * rng.random((3, 2)), features
    options = {"runs": 4, "steps": 200_000}
    for found in (
        sa.q_learning(*process, discount=0.6, **options),
        sa.policy_gradient(*process, **options),
    ):
        np.testing.assert_allclose(found.observed, found.predicted, atol=0.025)
        assert np.allclose(found.predicted[found.features], found.true, atol=1e-4) == (
            features == [0, 1, 2]
        )


def test_a_minimum_says_which_class_it_holds_for():
    coins, seen = sa.mixture([[1, 0], [0, 1]], [0.4, 0.6], values=[-1.0, 2.0]), set()
    for seed in range(4):
        with pytest.warns(TrainmemWarning, match="2 closed classes"):
            found = sa.minimize(lambda x, z: (x - z) ** 2, 0.0, noise=coins, maxiter=60, seed=seed)
        seen.add((round(found.x), found.message.split("only for ")[1].split(". ")[0]))
    assert seen == {
        (-1, "class 1, which has probability 0.4"),
        (2, "class 2, which has probability 0.6"),
    }


def test_opposite_gaps_do_not_cancel():
    def kernels(x):
        return np.array([[[0.5 - lean, 0.5 + lean]] * 2 for lean in (x, -x)])

    def step(z, x, memory, rng):
        memory[0] = memory[0] or rng.choice([-1, 1])
        return float(rng.random() < 0.5 + memory[0] * x)

    options = {"runs": 30, "steps": 300, "settle": 2, "delta": 0.2}
    finite = sa.gradient_gap(tilted_loss, sa.mixture(kernels, [0.5, 0.5], states=2), 0.0, **options)
    assert finite.by_class.ravel() == pytest.approx([-1, 1]) and not finite.exact.any()
    for gap in (
        finite,
        sa.gradient_gap(tilted_loss, sa.custom(step, 0.0, memory=1), 0.0, **options),
    ):
        assert "depends on the class" in gap.findings[0].answer
    one = sa.custom(lambda z, x, memory, rng: float(rng.random() < 0.5 + x), 0.0)
    assert "differ by" in str(sa.gradient_gap(tilted_loss, one, 0.0, **options))


def test_a_gap_that_a_small_sample_misses_is_still_reported_if_it_is_known():
    found = sa.gradient_gap(tilted_loss, responsive(0.5), 0.2, delta=1e-5, steps=5, runs=2)
    assert found.gap == 0 and "differ by -0.5" in str(found)
