import numpy as np
import pytest
from matplotlib.figure import Figure

from trainmem import InputError, TrainmemWarning, sa
from trainmem.sa.scenarios.limits import SIGNS, coin, running_mean


def sticky(rho, values=SIGNS):
    return sa.markov([coin((1 - rho) / 2), coin((1 + rho) / 2)], values=values)


def limit_of(h, noise, x0=0.0, **options):
    (limit,) = sa.predict(h, noise, x0, keep=4, **options).limits
    return limit


def text_of(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(
    ("step", "momentum", "rho", "variance"),
    [
        (0.1, 0, 0, 0.052632),
        (0.1, 0, 0.8, 0.323308),
        (0.01, 0.9, 0, 0.050132),
        (0.01, 0.9, 0.8, 0.394459),
    ],
)
def test_stationary_variances(step, momentum, rho, variance):
    limit = limit_of(running_mean, sticky(rho), schedule=step, momentum=momentum)
    assert limit.covariance == pytest.approx(np.array([[variance]]), abs=1e-6)
    assert limit.shift == pytest.approx(0, abs=1e-7) and limit.spread.exact


@pytest.mark.parametrize(("scale", "momentum"), [(2, 0), (0.5, 0.75)])
def test_falling_steps(scale, momentum):
    schedule = sa.Schedule(scale, 1, 1)
    limit = limit_of(running_mean, sticky(0.8), schedule=schedule, momentum=momentum)
    assert 10_000 * limit.covariance[0, 0] == pytest.approx(12, rel=0.005) and limit.shift is None
    assert limit.spread.times_independent == pytest.approx(9)


@pytest.mark.parametrize(("step", "mean"), [(0.2, 0.947205), (0.1, 0.751748), (0.05, 0.634328)])
def test_memory_shifts_the_mean_when_the_slope_depends_on_the_noise(step, mean):
    def h(x, z):
        return (1 - z) - (0.2, 1.8)[z] * x

    limit = limit_of(h, sticky(0.8, None), schedule=step)
    assert (limit.x, limit.x + limit.shift) == pytest.approx((0.5, mean), abs=1e-6)
    assert limit_of(h, sticky(0, None), schedule=step).shift == pytest.approx(0, abs=1e-7)


def test_momentum_is_that_of_torch():
    import torch

    log = np.random.default_rng(0).normal(size=(1, 30))
    x = torch.ones(2, dtype=torch.float64)
    optimizer = torch.optim.SGD([x], lr=0.1, momentum=0.7)
    for z in log[0]:
        x.grad = x - z
        optimizer.step()
    options = {"schedule": 0.1, "momentum": 0.7, "runs": 1, "steps": 30}
    with pytest.warns(TrainmemWarning, match="Robbins"):
        number = sa.simulate(running_mean, sa.replay(log), 1.0, compile=False, **options)
        vector = sa.simulate(running_mean, sa.replay(log), [1, 1], compile=False, **options)
    np.testing.assert_allclose([*number.final, *vector.final[0]], x[0].item())
    with pytest.raises(InputError, match="momentum"):
        sa.simulate(running_mean, sticky(0), 0.0, momentum=1)


def test_a_vector_with_momentum_and_a_martingale_agrees_with_its_runs():
    def h(x, z):
        return z - (1 + z / 2) * x[0] + x[1] / 2, -x[0] - x[1]

    noise = sa.hidden([[0.8, 0.2, 0], [0, 0.7, 0.3], [0.4, 0, 0.6]], [0, 1, 1], values=SIGNS)
    options = {"schedule": 0.05, "momentum": 0.6, "martingale": 0.5, "steps": 200, "runs": 20_000}
    with pytest.warns(TrainmemWarning, match="mimic"):
        limit = limit_of(h, noise, [0, 0], **options)
    with pytest.warns(TrainmemWarning, match="Robbins"):
        ends = sa.simulate(h, noise, [0, 0], keep=1, **options).final
    np.testing.assert_allclose(limit.covariance, np.cov(ends.T), rtol=0.05)
    np.testing.assert_allclose(limit.x + limit.shift, ends.mean(axis=0), atol=0.007)
    assert np.abs(limit.shift).min() > 0.02


def test_curvature_shifts_the_mean_too():
    # x is about Gaussian and E exp(x) = 1, so its mean is minus half its variance.
    limit = limit_of(lambda x, z: 1 + z - np.exp(x), sticky(0), schedule=0.01)
    assert limit.shift[0] == pytest.approx(-limit.covariance[0, 0] / 2, rel=0.01)
    assert not limit.spread.exact


def test_classes_with_one_limit_pool_their_spread():
    noise = sa.mixture([[coin(0.1), coin(0.9)], [coin(0.5)] * 2], [0.25, 0.75], values=SIGNS)
    limit = limit_of(running_mean, noise, schedule=0.1)
    assert limit.covariance[0, 0] == pytest.approx(0.25 * 0.323308 + 0.75 * 0.052632, abs=1e-5)


def test_other_noise_uses_its_long_run_covariance_and_says_when_that_fails():
    noise = sa.custom(lambda z, x, memory, rng: 0.8 * z + 0.6 * rng.normal(), 0.0)
    with pytest.warns(TrainmemWarning):
        small, large = (limit_of(running_mean, noise, schedule=a, runs=2) for a in (0.002, 0.1))
    assert small.covariance[0, 0] == pytest.approx(0.002 * 9 / 2, rel=0.1)
    assert not small.spread.doubt and "too large" in large.spread.doubt


def test_noise_that_follows_x_weakens_the_pull():
    noise = sa.markov(lambda x: [coin(0.25 + x / 2)] * 2, states=2)
    limit = limit_of(running_mean, noise, 0.5, schedule=0.002, runs=2, compile=False)
    assert limit.covariance[0, 0] == pytest.approx(0.002 * 0.25 / (2 * 0.5), rel=0.01)
    assert limit.shift is None


@pytest.mark.filterwarnings("ignore::trainmem.errors.TrainmemWarning")
@pytest.mark.parametrize(
    ("h", "noise", "options", "reason"),
    [
        (running_mean, sticky(0), {"schedule": sa.Schedule(0.5)}, "more slowly than 1/√n"),
        (running_mean, sticky(0), {"schedule": 2.5}, "without bound"),
        (lambda x, z: 1 - (1 + 4 * z) * x, sticky(0.9), {"schedule": 0.1}, "without bound"),
        (running_mean, sticky(0.8), {"schedule": 0.1, "bounds": (-0.5, 5)}, "reach the boundary"),
        (lambda x, z: z - x - 1, sticky(0), {"bounds": (0, 1)}, "on the boundary"),
        (lambda x, z: 0.6 - (z <= x), sa.markov([0.25] * 4), {"schedule": 0.1}, "jumps"),
        (lambda x, z: z - x**3, sticky(0), {"schedule": 0.1}, "far from linear"),
        (running_mean, sa.elephant(0.9), {}, "too slowly"),
    ],
)
def test_no_spread_is_made_up(h, noise, options, reason):
    found = sa.predict(h, noise, 0.0, keep=4, **options)
    assert found.limits[0].covariance is None and reason in text_of(found)


def test_a_comparison_shows_both_spreads_and_what_memory_costs():
    found = sa.compare(running_mean, sticky(0.8), 0.0, schedule=0.1, steps=200, runs=4000, keep=4)
    assert "6.1 times the variance of independent noise" in text_of(found)
    ax = Figure().add_subplot()
    assert found.plot(ax=ax) is ax.figure and ax.has_data()
    row, data = found.frame.iloc[0], found.to_dict()
    assert row["observed variance"] == pytest.approx(found.true.final.var(ddof=1))
    assert row["observed variance"] == pytest.approx(row["predicted variance"], rel=0.05)
    assert data["limits"][0]["covariance"] == [[row["predicted variance"]]]
    assert data["observed_spread"][0]["covariance"] == [[row["observed variance"]]]
