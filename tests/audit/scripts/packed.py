"""An optimizer whose momentum is a tensor subclass that supports few operations, as in torchao."""

import sys
from pathlib import Path

import torch

aten = torch.ops.aten


class Packed(torch.Tensor):
    def __new__(cls, codes):
        made = cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes = codes
        return made

    def __tensor_flatten__(self):
        return ["codes"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Packed(inner["codes"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op not in (aten.detach.default, aten._to_copy.default, aten.clone.default):
            raise NotImplementedError(op)
        return Packed(args[0].codes if op is aten.detach.default else args[0].codes.clone())


class Momentum(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            fresh = Packed(torch.zeros(weight.shape, dtype=torch.int8))
            codes = self.state[weight].setdefault("velocity", fresh).codes
            codes.copy_((0.8 * codes + 20 * weight.grad).clamp(-127, 127))
            weight.data -= codes / 1000


file, fault = Path(sys.argv[2], "last.pt"), sys.argv[4]
torch.manual_seed(0)
model, x, done = torch.nn.Linear(4, 2), torch.randn(9, 5, 4), 0
optimizer = Momentum(model.parameters(), {})
if "--resume" in sys.argv:
    weights, codes, done = torch.load(file)
    model.load_state_dict(weights)
    for weight, saved in zip(model.parameters(), codes * (fault != "lost"), strict=False):
        optimizer.state[weight]["velocity"] = Packed(saved * (fault != "zeroed"))
for update in range(done + 1, 9):
    model(x[update]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if update == 3:
        codes = [slots["velocity"].codes for slots in optimizer.state.values()]
        torch.save([model.state_dict(), codes, update], file)
