"""One table of optimizers, all held to the same contract."""

import copy
import inspect
import itertools
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import toys
from torch import nn, optim

import trainmem as tm
from trainmem.learner.borrowing import borrowed
from trainmem.learner.phase import Draw


class Lookahead:
    """A wrapper that is no `Optimizer`, and keeps its state in attributes."""

    def __init__(self, inner, period=2):
        self.inner, self._every, self.count = inner, period, 0
        self.param_groups = inner.param_groups
        self.slow = {p: p.detach().clone() for g in inner.param_groups for p in g["params"]}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        if self.count % self._every == 0:
            for parameter, slow in self.slow.items():
                parameter.data.copy_(slow.lerp_(parameter.data, 0.5))


class Counting(optim.Optimizer):
    """Builds state in its constructor, and counts its steps in the groups."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "k": 1})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["anchor"] = parameter.detach().clone()

    def step(self, closure=None):
        if closure:
            closure()
        (group,) = self.param_groups
        for p in group["params"]:
            p.data -= group["lr"] * (p.grad / group["k"] + p.data - self.state[p]["anchor"])
        group["k"] += 1


DENSE = {
    name: partial(kind, lr=0.02)
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer)
    if name not in ("Optimizer", "SparseAdam")
}


class Late(optim.Optimizer):
    """Creates a field of its groups on the first step, and draws from a generator of its own."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.source, self.clock = random.Random(0), SimpleNamespace(ticks=0)

    def step(self, closure=None):
        if closure:
            closure()
        (group,) = self.param_groups
        self.clock.ticks += 1
        if "scale" not in group:
            group["scale"] = float(group["params"][0].grad.norm())
        for p in group["params"]:
            p.data -= (
                group["lr"] * self.source.random() * p.grad / group["scale"] / self.clock.ticks
            )


OPTIMIZERS = {
    **DENSE,
    "LBFGS": partial(optim.LBFGS, lr=0.3, max_iter=3),
    "dampened SGD": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "fused AdamW": partial(optim.AdamW, fused=True, amsgrad=True),
    "Adagrad from 0.5": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "tensor lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.02)),
    "wrapper": lambda parameters: Lookahead(toys.adamw(parameters), period=3),
    "counting": Counting,
    "late": Late,
}
FIRST, SECOND, THIRD = (toys.batches(4, seed) for seed in (1, 2, 3))
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def matrices_only():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False)
    ).double()


def advance(engine, state, batches):
    return engine.advance([state], [tm.Phase(batches)], Draw(0, [0], "test"))[0]


def weights(state):
    return list(state.only("weights").values())


def on(device, batches):
    return [[tensor.to(device) for tensor in batch] for batch in batches]


def test_the_table_has_every_dense_optimizer():
    assert {"SGD", "Adam", "NAdam", "ASGD", "Rprop", "Adafactor", "LBFGS"} <= set(DENSE)
    assert "Muon" in DENSE or torch.__version__ < "2.9"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_restored_state_continues_as_if_never_interrupted(name, device):
    def start():
        torch.manual_seed(0)
        model = matrices_only().to(device)
        return model, OPTIMIZERS[name](model.parameters())

    model, optimizer = start()
    for batch in on(device, FIRST + THIRD):
        toys.step(model, optimizer, batch)
    with borrowed(tm.Learner(*start()), toys.PROBE) as engine:
        middle = advance(engine, engine.base, FIRST)
        advance(engine, middle, SECOND)  # a detour, which must leave nothing behind
        end = advance(engine, middle, THIRD)
    toys.assert_same(weights(end), [p.detach() for p in model.parameters()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_reset_is_a_new_optimizer_at_the_same_weights(name):
    learner = toys.trained(model=matrices_only, optimizer=OPTIMIZERS[name])
    with borrowed(learner, toys.PROBE) as engine:
        middle = advance(engine, engine.base, FIRST)
        end = advance(engine, engine.reset(middle, "optimizer"), THIRD)
        engine.load(middle)
        model = copy.deepcopy(learner.model)
    optimizer = OPTIMIZERS[name](model.parameters())
    for batch in THIRD:
        toys.step(model, optimizer, batch)
    toys.assert_same(weights(end), [p.detach() for p in model.parameters()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_caller_gets_everything_back(name):
    learner = toys.trained(model=matrices_only, optimizer=OPTIMIZERS[name])
    before = toys.everything(learner)
    tm.backflow(learner, toys.histories, toys.PROBE, repeats=1)
    toys.assert_same(toys.everything(learner), before)


@pytest.mark.parametrize(
    ("name", "slot", "start"),
    [
        ("AdamW", "exp_avg", 0),
        ("Rprop", "step_size", 0.02),
        ("NAdam", "mu_product", 1),
        ("Adagrad from 0.5", "sum", 0.5),
    ],
)
def test_one_slot_is_reset_and_all_else_untouched(name, slot, start):
    with borrowed(toys.trained(optimizer=OPTIMIZERS[name]), toys.PROBE) as engine:
        after = engine.reset(engine.base, f"optimizer.{slot}")
    changed = engine.base.differences(after)
    assert {key.slot for key in changed} == {slot} and len(changed) == 4
    assert all((after[key] == start).all() for key in changed)


@pytest.mark.parametrize(
    "carrier", ["weights", "buffers", "optimizer", "optimizer.exp_avg", "buffers.running_var"]
)
def test_one_carrier_is_taken_and_all_else_untouched(carrier):
    with borrowed(toys.trained(model=toys.cnn, optimizer=toys.adamw), toys.PROBE) as engine:
        first, second = (
            advance(engine, engine.base, FIRST),
            advance(engine, engine.base, SECOND[:3]),
        )
        engine.load(first.take(carrier, source=second))
        live = engine.capture(0)
    assert set(first.differences(live)) == set(second.only(carrier))
    toys.assert_same(live.only(carrier), second.only(carrier))


def test_a_reset_keeps_the_present_learning_rate():
    learner = toys.trained(optimizer=OPTIMIZERS["Adagrad from 0.5"])
    learner.optimizers[0].param_groups[0]["lr"] = 0.123
    with borrowed(learner, toys.PROBE) as engine:
        assert list(engine.reset(engine.base, "optimizer").only("schedule.lr").values()) == [0.123]


def test_resetting_the_second_moment_alone_warns():
    learner = toys.trained(optimizer=toys.adamw)
    with (
        borrowed(learner, toys.PROBE) as engine,
        pytest.warns(tm.TrainmemWarning, match="inflates"),
    ):
        engine.reset(engine.base, "optimizer.exp_avg_sq")


def test_a_wrapper_that_cannot_be_rebuilt_is_refused_a_reset():
    class Opaque(Lookahead):
        def __init__(self, inner, secret):
            super().__init__(inner, secret)

    learner = toys.trained(optimizer=lambda parameters: Opaque(toys.momentum(parameters), 2))
    with pytest.raises(tm.InputError, match="Cannot reset Opaque"):
        tm.backflow(learner, toys.histories, toys.PROBE, repeats=1)


class Countdown(optim.SGD):
    def __init__(self, params, warmup=3):
        super().__init__(params, lr=0.1)
        self.left = warmup

    def step(self, closure=None):
        self.left -= 1
        return super().step(closure) if self.left < 0 else None


class Secretive(optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.count = itertools.count().__next__

    def step(self, closure=None):
        return super().step(closure) if self.count() > 2 else None


def test_a_starting_value_that_is_lost_takes_a_factory():
    learner = toys.trained(optimizer=partial(Countdown, warmup=5))
    with borrowed(learner, toys.PROBE) as engine, pytest.raises(tm.InputError, match="'left'"):
        engine.reset(engine.base, "optimizer")
    learner.optimizer_factory = lambda model: Countdown(model.parameters(), warmup=5)
    with borrowed(learner, toys.PROBE) as engine:
        assert [*engine.reset(engine.base, "optimizer").only("optimizer.left").values()] == [5]
    assert learner.optimizers[0].left == 2


@pytest.mark.parametrize(
    ("kind", "factory", "reason"),
    [
        (Secretive, None, "Secretive: after a reset it steps unlike a new instance"),
        (Counting, lambda model: Counting(copy.deepcopy(model).parameters()), "other classes"),
        (Counting, lambda model: [], "must build 1"),
    ],
)
def test_a_reset_that_cannot_be_right_is_refused(kind, factory, reason):
    learner = toys.trained(optimizer=kind, optimizer_factory=factory)
    with borrowed(learner, toys.PROBE) as engine, pytest.raises(tm.InputError, match=reason):
        engine.reset(engine.base, "optimizer")


def test_a_slot_whose_start_is_unknown_is_not_zeroed():
    learner = toys.trained(optimizer=OPTIMIZERS["wrapper"])
    with borrowed(learner, toys.PROBE) as engine, pytest.raises(tm.InputError, match="'slow'"):
        engine.reset(engine.base, "optimizer.slow")
