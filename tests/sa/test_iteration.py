import functools

import numpy as np
import pytest

from trainmem import InputError, TrainmemWarning, sa
from trainmem.sa.scenarios.limits import running_mean

STICKY = sa.markov([[0.9, 0.1], [0.3, 0.7]])
TARGET = 1.0


def test_the_default_schedule_gives_the_running_mean_of_a_log():
    log = np.random.default_rng(0).normal(size=(3, 50))
    runs = sa.simulate(running_mean, sa.replay(log), 7.0, runs=3, steps=50, keep=50)
    np.testing.assert_allclose(runs.paths[:, 1:], log.cumsum(axis=1) / np.arange(1, 51))
    assert runs.compiled


def test_threads_thinning_and_plain_python_do_not_change_the_result(monkeypatch):
    monkeypatch.setattr("trainmem.sa.simulation.loops.BLOCK_STEPS", 600)

    def h(x, z):
        return (z - x[0], x[0] - x[1])

    options = {"runs": 9, "steps": 300, "martingale": 0.5, "bounds": (-0.2, [2, 0.4])}
    run = functools.partial(sa.simulate, h, STICKY, [0, 0], **options)
    one = run(threads=1, keep=300)
    assert one.compiled and len(np.unique(one.final[:, 0])) == 9
    assert (one.paths.min(), one.paths[..., 1].max()) == (-0.2, 0.4)
    np.testing.assert_array_equal(run(threads=3, keep=[5, 70]).paths, one.paths[:, [0, 5, 70, 300]])
    np.testing.assert_allclose(run(compile=False).final, one.final, rtol=1e-12)
    assert not np.array_equal(run(seed=1).final, one.final)


def test_a_function_that_numba_cannot_compile_runs_in_python_and_says_so():
    table = {0: 0.0, 1: 1.0}
    with pytest.warns(TrainmemWarning, match="plain Python"):
        slow = sa.simulate(lambda x, z: table[z] - x, STICKY, 0.0, runs=3, steps=100)
    assert not slow.compiled
    np.testing.assert_allclose(
        slow.final, sa.simulate(running_mean, STICKY, 0.0, runs=3, steps=100).final
    )


def test_a_changed_global_is_not_served_from_old_code(monkeypatch):
    def h(x, z):
        return TARGET - x

    assert sa.simulate(h, STICKY, 0.0, runs=1, steps=5).final[0] == 1
    monkeypatch.setitem(h.__globals__, "TARGET", 2.0)
    assert sa.simulate(h, STICKY, 0.0, runs=1, steps=5).final[0] == 2


@pytest.mark.parametrize("martingale", [2.0, lambda x, rng: 4.0 * (rng.random() < 0.5) - 2.0])
def test_martingale_noise_has_the_variance_of_a_mean(martingale):
    runs = sa.simulate(
        running_mean, sa.markov([1.0]), 0.0, martingale=martingale, runs=4000, steps=100
    )
    assert 100 * runs.final.var() == pytest.approx(4, rel=0.08)


def test_projection_and_random_steps():
    sizes = np.random.default_rng(0).random((4, 30))
    runs = sa.simulate(
        lambda x, z: 1.0,
        STICKY,
        0.0,
        runs=4,
        steps=30,
        schedule=sizes,
        project=lambda x: min(x, 15),
        compile=False,
    )
    np.testing.assert_allclose(runs.final, np.minimum(sizes.sum(axis=1), 15))


def test_a_diverging_run_is_flagged():
    with pytest.warns(TrainmemWarning) as caught:
        runs = sa.simulate(running_mean, sa.markov([1.0]), 1.0, schedule=3.0, runs=2, steps=100)
    assert any("2 of 2 runs diverged" in str(warning.message) for warning in caught)
    assert runs.diverged_at.tolist() == [40, 40]  # |x| doubles, and 2^40 > 1e12
    assert np.isnan(runs.final).all()
    assert "every run diverged" in str(runs)


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (0.1, "Σa² is infinite"),
        (sa.Schedule(power=0.5), "Σa² is infinite"),
        (lambda n: (n + 1) ** -1.5, "Σa is finite"),
    ],
)
def test_robbins_monro_is_checked(schedule, fault):
    with pytest.warns(TrainmemWarning, match=fault):
        sa.simulate(running_mean, STICKY, 0.0, schedule=schedule, runs=1, steps=1000)
    assert not sa.simulate(
        running_mean, STICKY, 0.0, schedule=lambda n: 1 / (n + 1), runs=1
    ).cautions


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sa.markov([[0.5, 0.6], [0.5, 0.5]]), "sums to 1.1"),
        (lambda: sa.markov([[0.5, 0.5]]), "shape"),
        (lambda: sa.markov(lambda x: np.eye(2)), "states="),
        (lambda: sa.markov(np.eye(2), start=2), "below 2"),
        (lambda: sa.higher_order(lambda x: x, order=12, states=2), "limit of 2,000"),
        (lambda: sa.elephant(1.2), "from 0 to 1"),
        (lambda: sa.simulate(running_mean, np.eye(2), 0.0), "sa.markov"),
        (lambda: sa.simulate(lambda x, z: z, STICKY, [0, 0]), "shape of x0"),
        (lambda: sa.simulate(running_mean, STICKY, 0.0, bounds=(1, 2)), "outside"),
        (lambda: sa.simulate(running_mean, STICKY, 0.0, keep=[-1, 3]), "keep"),
        (lambda: sa.simulate(running_mean, STICKY, 0.0, runs=10**8), "limit"),
        (lambda: sa.simulate(running_mean, sa.replay([0, 1]), 0.0), "only 2 rows"),
        (
            lambda: sa.simulate(
                lambda x, z: 1.0,
                sa.markov(lambda x: [[x, 1 - x]] * 2, states=2),
                0.5,
                compile=False,
            ),
            "not a probability",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
