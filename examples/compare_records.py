"""Two runs whose schedules differ, told apart afterwards from their records."""

import torch
from torch import nn

import trainmem as tm


def train(folder, decay_after):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    recorder = tm.Recorder(folder, model, optimizer, settings={"decay_after": decay_after})
    for step in range(1, 21):
        optimizer.param_groups[0]["lr"] = 0.1 if step <= decay_after else 0.01
        x, y = torch.randn(8, 4), torch.randint(2, (8,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        recorder.log(step, (x, y))


train("runs/first", decay_after=10)
train("runs/second", decay_after=15)
print(tm.diff("runs/first", "runs/second"))
