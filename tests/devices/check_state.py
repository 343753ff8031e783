import pytest
import torch
from devices.simulated import DEVICE
from torch import nn

import trainmem as tm
from trainmem.state.compare import difference, identical
from trainmem.state.snapshot import capture, restore
from trainmem.state.storage import Place


def trained(device):
    torch.manual_seed(0)
    model = nn.Linear(3, 2).to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    model(torch.ones(4, 3).to(device)).sum().backward()
    optimizer.step()
    return tm.Learner(model, optimizer)


def test_the_device_refuses_to_mix_with_the_cpu():
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2).to(DEVICE) + torch.ones(2)


@pytest.mark.parametrize("place", ["device", "cpu", "disk"])
def test_a_snapshot_goes_back_to_the_device(place):
    learner = trained(DEVICE)
    state = capture(learner.adapters, Place(place).copy)
    learner.optimizers[0].state.clear()
    restore(learner.adapters, state)
    slots = learner.optimizers[0].state[learner.model.weight]
    assert (slots["exp_avg"].device, slots["step"].device.type) == (DEVICE, "cpu")


def test_slots_from_a_file_are_placed_as_the_optimizer_would():
    saved, learner = capture(trained("cpu").adapters), trained(DEVICE)
    placed = {**saved, **learner.adapters[1].placed(saved)}
    theirs = torch.optim.Adam(learner.model.parameters())
    theirs.load_state_dict(trained("cpu").optimizers[0].state_dict())
    ours = {
        key.slot: value.device for key, value in placed.items() if key[::2] == ("optimizer", "bias")
    }
    assert ours == {slot: v.device for slot, v in theirs.state[learner.model.bias].items()}


def test_values_compare_across_devices():
    values = torch.arange(3.0)
    assert identical(values, values.to(DEVICE)) and identical(values.to(DEVICE), values)
    assert difference(values.to(DEVICE), values * 2).element == "[2]"
