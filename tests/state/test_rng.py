"""Accelerators' generators, with stand-ins for the backends."""

import pytest
import torch
import toys

import trainmem as tm
from trainmem.state.rng import global_generators, seed_for


@pytest.fixture(params=["cuda", "xpu"])
def lazy(request, monkeypatch):
    """The real backend with its real queue of seeds, and a function that starts it on the CPU."""
    backend, generator = getattr(torch, request.param), torch.Generator()
    if backend.is_available():
        pytest.skip("the stand-in needs a backend that cannot start")
    monkeypatch.setattr(backend, "_lazy_seed_tracker", type(backend._lazy_seed_tracker)())
    monkeypatch.setattr(backend, "default_generators", (generator,))
    monkeypatch.setattr(backend.random, "device_count", lambda: 1)

    def start():
        if not backend.is_initialized():
            monkeypatch.setattr(backend, "_initialized", True)
            for call, _ in filter(None, backend._lazy_seed_tracker.get_calls()):
                call()
        return generator

    return start


@pytest.mark.parametrize("started_by_build", [False, True])
def test_the_seed_that_the_caller_queued_holds(lazy, started_by_build):
    seen = []

    def build(seed):
        if started_by_build:
            seen.append(lazy().initial_seed())
        return toys.scalar(lr=0.1 + seed, outputs="logits")

    torch.manual_seed(1234)
    tm.backflow(build, toys.fixed([1.0], [2.0], [3.0]), toys.SCALAR_PROBE, seeds=[7, 8], repeats=1)
    assert lazy().initial_seed() == 1234 and seen == [7, 8] * started_by_build
    assert lazy() in global_generators().values()


def test_the_generator_of_mps_is_shared_by_the_branches_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda device: generator.get_state(),
        "set_rng_state": lambda state, device: generator.set_state(state),
        "manual_seed": generator.manual_seed,
    }.items():
        monkeypatch.setattr(torch.mps, name, function)
    learner = toys.trained(loss=lambda *a: toys.loss(*a) * torch.rand((), generator=generator))
    before = generator.get_state()
    result = tm.backflow(learner, toys.histories, toys.PROBE, repeats=1)
    assert result.noise_floor["tv"] == 0 and torch.equal(generator.get_state(), before)


def test_seeds_are_the_same_on_every_python():
    assert seed_for(0, 1, "b", 2) == 2413625261
