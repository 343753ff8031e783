"""Attribution, memory curves, tomography and probe size, against closed forms and twins."""

import copy
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
import toys
import twin
from torch import nn

import trainmem as tm
from trainmem.measure.tomography import run as tomography

ENGINES = pytest.mark.parametrize("engine", ["loop", "batched"])


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def share(result, carrier, column="mean", **where):
    return toys.line(result.summary, carrier=carrier, metric="tv", **where)[column]


@ENGINES
def test_opposite_momentum_is_all_the_optimizers(engine):
    phases = toys.fixed([0.8, -1.44], [-0.8, 1.44], [1.0])
    result = tm.attribute(toys.scalar(), phases, toys.SCALAR_PROBE, repeats=2, engine=engine)
    assert share(result, "optimizer") == pytest.approx(0.0358947606, abs=5e-11)
    assert share(result, "weights") == pytest.approx(0, abs=1e-15)


def test_shares_match_an_average_over_all_orders_of_deep_copies():
    learner = toys.trained(model=toys.cnn, optimizer=toys.adamw)
    a, a_prime, b = toys.histories(np.random.default_rng([0, 0]))
    first, second = twin.entering(learner, a, a_prime, toys.adamw)["carry"]

    def worth(taken):
        mixed = twin.graft(
            second if "weights" in taken else first, second if "optimizer" in taken else first
        )
        for own, other in zip(
            mixed[0].buffers(), (second if "buffers" in taken else first)[0].buffers(), strict=True
        ):
            own.copy_(other)
        return twin.distances(twin.train(first, b), twin.train(mixed, b))["tv"]

    result = tm.attribute(learner, toys.histories, toys.PROBE, repeats=1)
    carriers = ("weights", "buffers", "optimizer")
    for carrier in carriers:
        before = [order[: order.index(carrier)] for order in itertools.permutations(carriers)]
        assert share(result, carrier) == pytest.approx(
            np.mean([worth((*s, carrier)) - worth(s) for s in before])
        )
        assert share(result, carrier, "alone") == pytest.approx(worth((carrier,)))


@pytest.mark.filterwarnings("ignore:This split is unreliable")
@pytest.mark.parametrize("by", ["carrier", "slot", "layer"])
def test_shares_sum_to_the_carry_distance(by):
    arguments = (
        partial(toys.trained, model=toys.cnn, optimizer=toys.adamw),
        toys.histories,
        toys.PROBE,
    )
    result = tm.attribute(*arguments, by=by, orders=4, seeds=2, repeats=2)
    carry = tm.backflow(*arguments, conditions="carry", seeds=2, repeats=2).summary.set_index(
        "metric"
    )["d2"]
    assert result.summary.groupby("metric")["mean"].sum().to_dict() == pytest.approx(
        carry.to_dict()
    )
    assert result.summary["sampling_error"].any() == (by == "layer")


def test_plain_sgd_gives_hidden_state_exactly_nothing():
    arguments = (toys.trained(optimizer=plain_sgd), toys.histories, toys.PROBE)
    assert share(tm.attribute(*arguments, repeats=2), "optimizer", "high") == 0
    curve = tm.memory_curve(*arguments, repeats=2)
    assert curve.half_life is None and not curve.influence["mean"].any()


def test_a_carrier_that_nothing_reads_is_not_observed():
    learner = toys.trained()
    learner.average = torch.optim.swa_utils.AveragedModel(learner.model)
    result = tm.attribute(learner, toys.histories, toys.PROBE, repeats=2)
    assert (share(result, "average"), share(result, "average", "note")) == (0, "not observed")


def test_the_users_own_state_gets_its_share():
    class Baseline:
        mean = 0.0

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

    def loss(model, c):
        target, baseline.mean = baseline.mean, c
        return (model.w - target) ** 2 / 2

    baseline = Baseline()
    learner = toys.scalar(0.1, 0, loss, extras={"baseline": baseline}, outputs="values")
    result = tm.attribute(learner, toys.fixed([1.0], [3.0], [0.0]), toys.SCALAR_PROBE, repeats=1)
    assert toys.line(result.summary, carrier="other.baseline")["mean"] == pytest.approx(0.2)


def test_a_split_of_adams_moments_that_blows_up_is_flagged():
    learner = toys.scalar(loss=lambda model, c: c * model.w)
    learner.optimizers = [toys.adamw(learner.model.parameters())]
    with pytest.warns(tm.TrainmemWarning, match="unreliable"):
        result = tm.attribute(
            learner, toys.fixed([0.01], [10.0], [0.01]), toys.SCALAR_PROBE, by="slot", repeats=1
        )
    assert share(result, "optimizer", "note", part="exp_avg") == "unreliable"


@ENGINES
def test_momentum_fades_by_its_closed_form(engine):
    learner = toys.scalar(loss=lambda model, c: c * model.w, outputs="values")
    phases = toys.fixed([-0.001, 0.0019], [0.001, -0.0019], [0.0] * 20)
    result = tm.memory_curve(learner, phases, toys.SCALAR_PROBE, repeats=1, engine=engine)
    gaps = 0.1 * 0.002 * 0.9 * (1 - 0.9 ** np.arange(21)) / 0.1
    assert toys.values(result, "distance", condition="carry", metric="rms") == pytest.approx(
        gaps, abs=1e-15
    )
    assert result.half_life == pytest.approx(math.log(0.5) / math.log(0.9))
    total = toys.line(result.summary, statistic="total_backflow", condition="carry")["mean"]
    assert total == pytest.approx(gaps[-1])


def test_a_half_life_past_the_horizon():
    result = tm.memory_curve(
        toys.scalar(), toys.fixed([1.0], [2.0], [0.0] * 4), toys.SCALAR_PROBE, repeats=1
    )
    assert result.half_life == math.inf and "> 3 steps" in str(result)


def test_the_curve_and_the_influence_match_the_twin():
    learner = toys.trained(model=toys.cnn, optimizer=toys.adamw)
    histories = partial(toys.histories, k=3)
    a, a_prime, b = histories(np.random.default_rng([0, 0]))
    result = tm.memory_curve(learner, histories, toys.PROBE, repeats=1)
    entering = twin.entering(learner, a, a_prime, toys.adamw)
    for condition, pair in entering.items():
        expected = [
            twin.distances(*(twin.train(branch, b[:t]) for branch in pair))["tv"] for t in range(4)
        ]
        assert toys.values(result, "distance", condition=condition) == pytest.approx(expected)
    (first, second), expected = entering["transplant"], []
    for batch in b:
        first, second = twin.train(first, [batch]), twin.train(second, [batch])
        expected.append(twin.distances(first, second)["tv"])
        second = twin.graft(first, second)
    assert result.influence.query("metric == 'tv'")["mean"].tolist() == pytest.approx(expected)


def test_a_curve_ends_where_backflow_does_even_with_dropout():
    arguments = (toys.trained(model=lambda: toys.mlp(nn.Dropout())), toys.histories, toys.PROBE)
    curve, backflow = tm.memory_curve(*arguments, repeats=2), tm.backflow(*arguments, repeats=2)
    assert curve.frame.query("step == 2")["distance"].tolist() == backflow.frame["d2"].tolist()


def linear_tomography(lr, slots, histories=None, **options):
    learner = toys.scalar(lr, 0, outputs="values")
    return tm.tomography(
        learner,
        histories or {"x": [3.0], "y": [-1.0]},
        toys.SCALAR_PROBE,
        slots=slots,
        repeats=1,
        **options,
    )


@pytest.mark.parametrize("options", [{"engine": "loop"}, {"engine": "batched"}, {"sample": 46}])
def test_tomography_of_plain_sgd(options):
    result = linear_tomography(0.5, 6, **options)
    assert result.effects["mean"].tolist() == pytest.approx(0.5 * 0.5 ** np.arange(6) * 2)
    assert result.interactions["mean"].max() < 1e-14 and len(result.interactions) == 15
    assert result.order_effects["mean"].tolist() == pytest.approx([0.5**2 * 4])
    assert result.depth == 3  # the last j slots leave 4⁻ʲ of the variance


def test_tomography_trains_each_beginning_once():
    calls = []
    learner = toys.scalar(loss=lambda model, c: calls.append(c) or (model.w - c) ** 2)
    counts = []
    for repeats in (1, 2):
        calls.clear()
        tm.tomography(
            learner,
            {"x": [1.0], "y": [2.0], "z": [4.0]},
            toys.SCALAR_PROBE,
            slots=4,
            repeats=repeats,
        )
        counts.append(len(calls))
    assert counts[1] - counts[0] == 3 + 3**2 + 3**3 + 3**4


def test_tomography_matches_the_anova_of_deep_copies(monkeypatch):
    learner, named = (
        toys.trained(),
        dict(zip("xyz", toys.histories(np.random.default_rng(0)), strict=True)),
    )
    probe, start = toys.batches(1, rows=2000), (learner.model, learner.optimizers[0])
    table = np.array(
        [
            [twin.probabilities(twin.train(start, x + y), probe) for y in named.values()]
            for x in named.values()
        ]
    )
    first, last, mean = (
        table.mean(1, keepdims=True),
        table.mean(0, keepdims=True),
        table.mean((0, 1)),
    )
    expected = [
        np.sqrt(np.mean(term**2))
        for term in (last - mean, first - mean, table - first - last + mean)
    ]
    for values, tolerance in ((2**24, 1e-9), (0, 0.07)):  # whole, and folded into 1,024 values
        monkeypatch.setattr(tomography, "TABLE_VALUES", values)
        result = tm.tomography(learner, named, probe, slots=2, repeats=1)
        assert [*result.effects["mean"], *result.interactions["mean"]] == pytest.approx(
            expected, rel=tolerance
        )


def test_a_design_past_the_budget_is_refused_with_the_sampled_one():
    with pytest.raises(tm.InputError, match=r"1,048,576 sequences.*sample="):
        linear_tomography(0.5, 20)


def test_probe_subsets_average_to_the_whole_and_spread_as_they_shrink():
    arguments = (toys.trained(), toys.histories, toys.batches(2, rows=256))
    result = tm.probe_sensitivity(*arguments, sizes=[4, 32], repeats=3)
    whole = toys.values(tm.backflow(*arguments, repeats=3), "delta", condition="carry")
    assert toys.values(result, "delta", size=512) == pytest.approx(whole)
    assert toys.values(result, "delta", size=32).reshape(3, 16).mean(1) == pytest.approx(whole)
    small, large = (toys.line(result.summary, metric="tv", size=size).spread for size in (4, 32))
    assert small > 1.5 * large > 0


def test_a_monitor_logs_and_leaves_training_bit_identical():
    def train(monitor):
        learner = toys.trained(model=lambda: toys.cnn(nn.Dropout()), optimizer=toys.adamw)
        logged = []
        for step, batch in enumerate(toys.batches(6), 1):
            toys.step(learner.model, learner.optimizers[0], batch)
            logged.append(monitor(learner, step))
        return copy.deepcopy(toys.everything(learner)), logged

    watched, logged = train(tm.Monitor(toys.histories, toys.PROBE, every=3, repeats=2))
    toys.assert_same(watched, train(lambda *_: {})[0])
    assert [bool(entry) for entry in logged] == [False, False, True] * 2
    assert logged[2]["trainmem/transplant"] > 0


def test_hidden_states_that_differ_by_rounding_have_no_half_life():
    phases = toys.fixed([8.0, 8.0], [0.0, 14.400000000000002], [0.0] * 12)
    assert tm.memory_curve(toys.scalar(), phases, toys.SCALAR_PROBE, repeats=1).half_life is None


def test_a_depth_under_plain_sgd_is_not_put_down_to_hidden_state():
    assert "no sign of hidden state" in linear_tomography(0.1, 3).findings()[0].detail


def test_an_influence_that_comes_late_is_not_called_absent():
    bare = toys.scalar()
    # The rate is 0 in the first two steps of B, so the momentum cannot act yet.
    pause = torch.optim.lr_scheduler.LambdaLR(bare.optimizers[0], lambda step: step not in (1, 2))
    options = {"loss": bare.loss, "predict": bare.predict, "outputs": "values"}
    learner = tm.Learner(bare.model, bare.optimizers[0], scheduler=pause, **options)
    phases = toys.fixed([1.0], [2.0], [0.0] * 9)
    result = tm.memory_curve(learner, phases, toys.SCALAR_PROBE, repeats=1)
    assert result.half_life is None and "largest at lag 2" in result.findings()[0].detail
