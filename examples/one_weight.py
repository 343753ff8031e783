"""The smallest memory there is: two runs at the same weight, with opposite momentum."""

import torch

import trainmem as tm

model = torch.nn.Linear(1, 1, bias=False).double()
torch.nn.init.zeros_(model.weight)
learner = tm.Learner(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    loss=lambda model, target: (model.weight - target).square().sum() / 2,
    predict=lambda model, batch: model.weight,  # one logit: the probability is sigmoid(w)
)


def histories(rng):
    return [0.8, -1.44], [-0.8, 1.44], [1.0]  # A and A′ both end at w = 0; then B


print(tm.backflow(learner, histories, probe=[None], repeats=2))
