"""Measurements on a second device, which has no float64, against the same on the CPU."""

from functools import partial

import pandas as pd
import pytest
import torch
import toys
from devices.simulated import DEVICE, status

import trainmem as tm
from trainmem.state.rng import global_generators

MEASUREMENTS = {
    "backflow": partial(tm.backflow, histories=toys.histories32, metrics=["tv", "js", "rms"]),
    "attribute": partial(tm.attribute, histories=toys.histories32),
    "memory_curve": partial(tm.memory_curve, histories=toys.histories32, conditions="carry"),
    "probe_sensitivity": partial(tm.probe_sensitivity, histories=toys.histories32, sizes=[10]),
    "tomography": partial(
        tm.tomography, histories={"x": toys.PROBE32, "y": toys.PROBE32[:1]}, slots=2
    ),
    "switch": partial(tm.switch, data=lambda rng: toys.histories32(rng)[0], lr=0.1, points=1),
    "impact": partial(tm.impact, data=lambda rng: toys.histories32(rng)[0]),
    "order_cost": partial(tm.order_cost, stream=toys.PROBE32),
}


@pytest.fixture(autouse=True)
def without_float64(monkeypatch):
    monkeypatch.setattr(status, "has_float64", False)


def learner(device, **options):
    torch.manual_seed(0)
    model = toys.mlp().float().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    return tm.Learner(model, optimizer, **options)


def assert_as_on_the_cpu(name, engine, **options):
    ours, expected = (
        MEASUREMENTS[name](learner(device, **options), probe=toys.PROBE32, repeats=1, engine=e)
        for device, e in ((DEVICE, engine), ("cpu", "loop"))
    )
    assert ours.manifest["device"] == "sim:0"
    pd.testing.assert_frame_equal(ours.frame, expected.frame, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_each_measurement(name):
    assert_as_on_the_cpu(name, "loop")


@pytest.mark.parametrize("loss", [None, lambda model, batch: 2 * toys.loss(model, batch)])
def test_the_batched_engine(loss):
    assert_as_on_the_cpu("backflow", "batched", loss=loss)


def test_the_generator_of_another_accelerator_is_part_of_rng(monkeypatch):
    generator = torch.Generator()
    for name, function in {
        "get_rng_state": lambda device: generator.get_state(),
        "set_rng_state": lambda state, device: generator.set_state(state),
        "manual_seed_all": generator.manual_seed,
    }.items():
        monkeypatch.setattr(torch.sim, name, function, raising=False)
    assert "torch.sim:0" in global_generators()
    noisy = learner(DEVICE, loss=lambda *a: toys.loss(*a) * torch.rand((), generator=generator))
    before = generator.get_state()
    result = tm.backflow(noisy, toys.histories32, toys.PROBE32, repeats=1, conditions="carry")
    assert result.noise_floor["tv"] == 0 and torch.equal(generator.get_state(), before)
