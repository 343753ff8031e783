import torch
from torch import nn

from trainmem.state.inventory import Inventory
from trainmem.state.snapshot import capture, restore
from trainmem.state.values import tensors


class Rebinding(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + x.mean()
        return super().forward(x)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(2, 3, 5, 5)).sum().backward()
    optimizer.step()


def layout(adapters):
    found = tensors([adapter.read() for adapter in adapters])
    return found, [(tensor.data_ptr(), tensor.stride()) for tensor in found]


def test_tensors_return_to_their_addresses_after_a_branch_replaced_them():
    model = Rebinding().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step(model, optimizer)
    adapters = Inventory(model, [optimizer], average={"w": torch.ones(2)}).adapters
    state, (_held, before) = capture(adapters), layout(adapters)
    restore(adapters, state)
    optimizer.state.clear()
    step(model, optimizer)
    restore(adapters, state)
    assert layout(adapters)[1] == before
    assert not capture(adapters).differences(state)


def test_slots_that_shared_a_tensor_can_take_different_values():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    zeros = torch.zeros(1, 2)
    optimizer.state[model.weight].update(a=zeros, b=zeros, start=model.weight.data)
    adapters = Inventory(model, [optimizer]).adapters
    first = capture(adapters)
    restore(adapters, first)
    optimizer.state[model.weight].update(a=zeros + 1, b=zeros + 2, start=zeros + 3)
    second = capture(adapters)
    for state in (second, first, second):
        restore(adapters, state)
        assert not capture(adapters).differences(state)


def test_a_source_of_batches_is_data():
    class Cursor:
        def __init__(self):
            self.position = 0

        def __next__(self):
            return self.position

    model = nn.Linear(1, 1)
    extras = {"cursor": Cursor(), "queue": [1]}
    state = capture(Inventory(model, [], extras=extras).adapters)
    assert {key.owner: key.carrier for key in state if key.owner in extras} == {
        "cursor": "data",
        "queue": "other",
    }
