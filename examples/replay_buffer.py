"""Does my run's memory sit in the optimizer or in the replay buffer, and must I save the buffer?

A classifier learns classes 0 to 2, then classes 3 to 5, and rehearses from a buffer of old rows.
"""

import torch
from torch import nn

import trainmem as tm

torch.manual_seed(0)
centres = torch.randn(6, 10)


def rows(classes, count):
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,))]
    return centres[labels] + torch.randn(count, 10), labels


class ReplayBuffer:
    """Each batch is 16 rows of the current task, and 16 that were seen before."""

    def __init__(self):
        self.x, self.y, self.task = torch.empty(0, 10), torch.empty(0).long(), [3, 4, 5]

    def remember(self, x, y):
        self.x, self.y = torch.cat([self.x, x]), torch.cat([self.y, y])

    def __next__(self):
        x, y = rows(self.task, 16)
        old = torch.randperm(len(self.y))[:16]
        return torch.cat([x, self.x[old]]), torch.cat([y, self.y[old]])


def loss(model, batch):
    if model.training:
        buffer.remember(batch[0][:16], batch[1][:16])
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


model, buffer = nn.Linear(10, 6), ReplayBuffer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for buffer.task in [[0, 1, 2]] * 20 + [[3, 4, 5]] * 5:
    optimizer.zero_grad()
    loss(model, next(buffer)).backward()
    optimizer.step()

learner = tm.Learner(model, optimizer, loss=loss, data=buffer, data_factory=ReplayBuffer)
probe = [rows(range(6), 1000)]


def histories(rng):
    """A and A′ show it different classes. B is three batches from the buffer."""
    return [rows([0, 1, 2], 16)], [rows([3, 4, 5], 16)], 3


print(tm.attribute(learner, histories, probe, repeats=4), end="\n\n")
print(tm.impact(learner, 15, probe, changes=["optimizer reset", "data position lost"], repeats=4))
