import pytest
import torch
from devices.simulated import DEVICE, status
from torch import nn

import trainmem as tm
from trainmem.state.checksums import checksum, tensor_checksum, tensor_checksums


def learner_on(device, layers=1, steps=1):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)))
    model.register_buffer("seen", None)
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(steps):
        model.seen = torch.ones(4, 3).to(device)
        model(model.seen).sum().backward()
        optimizer.step()
    return tm.Learner(model, optimizer)


def test_checksums_are_those_of_the_cpu_in_one_read():
    large = torch.randn(300, 101)
    tensors = [large, large.T, large[1:].bfloat16(), large[0, 0], large[:0], large[0] > 0]
    moved = [tensor.to(DEVICE) for tensor in tensors]
    before = status.reads
    assert tensor_checksums([*moved, large]) == list(map(tensor_checksum, [*tensors, large]))
    assert checksum({"x": moved}) == checksum({"x": tensors})
    assert status.reads - before == 2


@pytest.mark.parametrize("layers", [1, 12])
def test_a_log_waits_for_the_device_once(tmp_path, layers):
    for device in ("cpu", DEVICE):
        recorder = tm.Recorder(tmp_path / str(device), learner_on(device, layers))
        batch, before = torch.ones(2).to(device), status.reads
        recorder.log(1, batch)
    assert status.reads - before == 1
    assert tm.diff(tmp_path / "cpu", tmp_path / str(DEVICE)).equal


@pytest.mark.parametrize(("saved", "live"), [("cpu", DEVICE), (DEVICE, "cpu"), (DEVICE, DEVICE)])
def test_a_restore_follows_the_live_model(tmp_path, saved, live):
    source, learner = learner_on(saved), learner_on(live, steps=0)
    tm.restore_state(tm.save_state(tmp_path / "s", source), learner)
    weight = learner.model[0].weight
    slots = learner.optimizers[0].state[weight]
    placed = (slots["exp_avg"], slots["exp_avg_sq"], weight.grad, learner.model.seen)
    assert {tensor.device for tensor in placed} == {torch.device(live)} and slots["step"].is_cpu
    for each in (source, learner):
        each.optimizers[0].step()
    assert torch.equal(weight.cpu(), source.model[0].weight.cpu())
