"""Back-flow against closed forms and a deep-copy twin, and what it does to its caller."""

import gc
import weakref

import numpy as np
import pytest
import torch
import toys
import twin
from scipy import stats
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainmem as tm
from trainmem.learner.loop import LoopEngine


def scalar_figures(learner, phases, column, engine):
    result = tm.backflow(learner, toys.fixed(*phases), toys.SCALAR_PROBE, repeats=1, engine=engine)
    return [toys.values(result, column, condition=c)[0] for c in toys.CONDITIONS]


@pytest.mark.parametrize("engine", ["loop", "batched"])
class TestKnownAnswers:
    def test_equal_weights_with_opposite_momentum(self, engine):
        phases = ([0.8, -1.44], [-0.8, 1.44], [1.0])
        assert scalar_figures(toys.scalar(), phases, "d1", engine) == pytest.approx(
            [0] * 4, abs=1e-15
        )
        d2 = scalar_figures(toys.scalar(), phases, "d2", engine)
        assert d2 == pytest.approx([0.0358947606, 0, 0, 0.0358947606], abs=5e-11)

    def test_backflow_without_any_optimizer_state(self, engine):
        learner, phases = toys.scalar(0.5, 0), ([8.0], [6.0], [0.0])
        assert scalar_figures(learner, phases, "d1", engine) == pytest.approx(
            [0.0294396632] * 3 + [0], abs=5e-11
        )
        assert scalar_figures(learner, phases, "d2", engine) == pytest.approx(
            [0.0632226018] * 3 + [0], abs=5e-11
        )

    def test_a_reset_matters_though_the_buffers_are_equal(self, engine):
        d2 = scalar_figures(toys.scalar(), ([8.0, 8.0], [0.0, 14.4], [0.0]), "d2", engine)
        assert d2 == pytest.approx([0.0345, 0.0973, 0.0345, 0], abs=5e-5)
        assert d2[3] < 1e-15


def test_the_same_history_gives_exactly_zero_with_dropout_and_batchnorm():
    def same(rng):
        a, _, b = toys.histories(rng)
        return a, a, b

    result = tm.backflow(
        lambda s: toys.trained(s, lambda: toys.cnn(nn.Dropout()), toys.adamw),
        same,
        toys.PROBE,
        seeds=2,
        repeats=2,
    )
    assert (result.frame[["d1", "d2", "delta"]] == 0).all(axis=None)
    assert set(result.summary["verdict"]) == {"negligible"}


@pytest.mark.parametrize("optimizer", [toys.momentum, toys.adamw])
@pytest.mark.parametrize("model", [toys.mlp, toys.cnn])
def test_against_the_twin(model, optimizer):
    result = tm.backflow(
        lambda s: toys.trained(s, model, optimizer),
        toys.histories,
        toys.PROBE,
        seeds=[3, 7],
        repeats=2,
    )
    for (seed, repeat), rows in result.frame.groupby(["seed", "repeat"]):
        a, a_prime, b = toys.histories(np.random.default_rng([seed, repeat]))
        for condition, pair in twin.entering(
            toys.trained(seed, model, optimizer), a, a_prime, optimizer
        ).items():
            ends = [twin.train(branch, b) for branch in pair]
            for metric, d2 in twin.distances(*ends).items():
                row = toys.line(rows, condition=condition, metric=metric)
                assert (row.d1, row.d2) == pytest.approx(
                    (twin.distances(*pair)[metric], d2), rel=1e-8, abs=1e-15
                )
            losses = [
                np.mean([toys.loss(end[0].eval(), batch).item() for batch in toys.PROBE])
                for end in ends
            ]
            assert [row.loss2, row.loss2_prime] == pytest.approx(losses)


def test_intervals_are_students_t_on_seed_means_and_contrasts_are_paired():
    result = tm.backflow(toys.trained, toys.histories, toys.PROBE, seeds=4, repeats=3)
    carry, reset = (
        toys.values(result, "delta", condition=c).reshape(4, 3).mean(1) for c in ("carry", "reset")
    )
    for row, test in (
        (toys.line(result.summary, condition="carry", metric="tv"), stats.ttest_1samp(carry, 0)),
        (
            toys.line(result.contrasts, condition="reset", metric="tv"),
            stats.ttest_rel(carry, reset),
        ),
    ):
        assert (row.low, row.high, row.p) == pytest.approx(
            (*test.confidence_interval(), test.pvalue)
        )
        assert (row.unit, row.n) == ("seed", 4)


def test_units_follow_the_distinct_models():
    def summary(source, **options):
        result = tm.backflow(source, toys.histories, toys.PROBE, conditions="carry", **options)
        return *result.summary.iloc[0][["unit", "n"]], " ".join(str(result).split())

    *unit, text = summary(toys.trained(), repeats=3)
    assert unit == ["repeat", 3] and "this one checkpoint only" in text
    *unit, text = summary(lambda seed: toys.trained(0), seeds=3, repeats=2)
    assert unit == ["repeat", 6] and "only 1 distinct model" in text
    assert summary(lambda seed: toys.trained(seed % 2), seeds=4, repeats=2)[:2] == ("seed", 2)
    *unit, text = summary(toys.trained, seeds=2, repeats=3, interval="pooled-bootstrap")
    assert unit == ["repeat", 6] and "conditional on these trained models" in text
    assert "no interval" in summary(toys.trained(), repeats=1)[2]


def test_no_result_depends_on_the_other_seeds_or_the_callers_generators():
    def build(seed):
        model = toys.mlp(nn.Dropout())  # seeded by trainmem
        return tm.Learner(model, toys.momentum(model.parameters()))

    both = tm.backflow(build, toys.histories, toys.PROBE, seeds=[1, 2], repeats=2).frame
    torch.manual_seed(1234)
    one = tm.backflow(build, toys.histories, toys.PROBE, seeds=[2], repeats=2).frame
    assert both[both["seed"] == 2].reset_index(drop=True).equals(one)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [1, 5, 14])
def test_the_caller_gets_everything_back_after_an_interruption(error, after):
    learner = toys.trained(model=lambda: toys.cnn(nn.Dropout()), optimizer=toys.adamw)
    learner.schedulers = [torch.optim.lr_scheduler.StepLR(learner.optimizers[0], 1)]
    learner.model[1].eval()
    updates = iter(range(after))

    def interrupt(*_):
        if next(updates, None) is None:
            raise error

    learner.optimizers[0].register_step_post_hook(interrupt)
    before = toys.everything(learner)
    with pytest.raises(error):
        tm.backflow(
            learner,
            lambda rng: [tm.Phase(p, lr=0.5) for p in toys.histories(rng)],
            toys.PROBE,
            repeats=2,
        )
    toys.assert_same(toys.everything(learner), before)


@pytest.mark.parametrize("measure", [tm.backflow, tm.memory_curve, tm.attribute])
def test_the_states_alive_at_once_do_not_grow_with_repeats(monkeypatch, measure):
    alive, peaks, capture = [], [], LoopEngine.capture

    def counting(self, skipped):
        state = capture(self, skipped)
        alive.append(weakref.ref(next(iter(state.only("weights").values()))))
        peaks[-1] = max(peaks[-1], sum(reference() is not None for reference in alive))
        return state

    monkeypatch.setattr(LoopEngine, "capture", counting)
    for repeats in (2, 20):
        gc.collect()
        peaks.append(0)
        measure(toys.trained(), toys.histories, toys.PROBE, repeats=repeats, engine="loop")
    assert peaks[1] <= peaks[0] <= 16


def averaged(predict_with_it):
    learner = toys.trained(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    average = AveragedModel(learner.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    average.update_parameters(learner.model)

    def distilled(model, batch):
        return (
            toys.loss(model, batch) + (model(batch[0]) - average(batch[0]).detach()).square().mean()
        )

    predict = (lambda model, batch: average(batch[0])) if predict_with_it else None
    return tm.Learner(
        learner.model, learner.optimizers, average=average, loss=distilled, predict=predict
    )


@pytest.mark.parametrize(("predict_with_it", "hidden"), [(True, ""), (False, "average")])
def test_an_average_is_hidden_only_if_the_probe_cannot_read_it(predict_with_it, hidden):
    result = tm.backflow(averaged(predict_with_it), toys.histories, toys.PROBE, repeats=2)
    assert set(result.frame["hidden"]) == {hidden}
    assert (toys.values(result, "d1", condition="transplant") == 0).all()
    assert (toys.values(result, "d2", condition="transplant") > 0).all() == bool(hidden)


def test_a_transplant_that_the_probe_can_see_stops_and_names_the_carrier():
    learner = toys.scalar()
    state = learner.optimizers[0].state
    learner.predict = lambda m, _: (m.w - state.get(m.w, {}).get("momentum_buffer", 0)).reshape(
        1, 1
    )
    with pytest.raises(tm.InputError, match="Transplanting optimizer changes the predictions"):
        tm.backflow(learner, toys.fixed([1.0], [2.0], [3.0]), toys.SCALAR_PROBE)


class ScheduleFree(torch.optim.Optimizer):
    """Trains at y, halfway between the average x and the iterate z; evaluates at x."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "train_mode": True})

    def _swap(self, mode, weight):
        for group in self.param_groups:
            for p in group["params"] if group["train_mode"] != mode else ():
                p.data.lerp_(self.state[p].get("z", p.data), weight)
            group["train_mode"] = mode

    def eval(self):
        self._swap(False, -1.0)

    def train(self):
        self._swap(True, 0.5)

    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("z", p.detach().clone()).sub_(0.1 * p.grad)
            p.data.sub_(0.075 * p.grad)


def test_a_schedule_free_optimizer_is_probed_at_its_evaluation_weights():
    learner = toys.scalar(outputs="values")
    learner.optimizers = [ScheduleFree(learner.model.parameters())]
    result = tm.backflow(learner, toys.fixed([1.0], [3.0], [0.0]), toys.SCALAR_PROBE, repeats=1)
    assert toys.values(result, "d1", condition="carry", metric="rms") == pytest.approx(2 * 0.05)
    assert learner.optimizers[0].param_groups[0]["train_mode"]


def test_values_get_rms_which_certifies_nothing():
    phases = toys.fixed([0.8, -1.44], [-0.8, 1.44], [1.0])
    result = tm.backflow(toys.scalar(outputs="values"), phases, toys.SCALAR_PROBE, repeats=2)
    assert toys.values(result, "d2", condition="carry", metric="rms") == pytest.approx([0.144] * 2)
    assert set(result.frame["metric"]) == {"rms"} and "certifies nothing" in str(result)


def test_a_step_that_edits_its_batch_harms_no_other_branch():
    def editing(model, batch):
        return toys.loss(model, (batch[0].mul_(2), batch[1]))

    result = tm.backflow(toys.trained(loss=editing), toys.histories, toys.PROBE, repeats=1)
    assert not any(result.noise_floor.values())
    toys.assert_same(toys.PROBE, toys.batches(2, seed=99, rows=10))
