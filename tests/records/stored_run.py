"""The run that the fixtures named `full` hold. Its arithmetic is exact, so it repeats anywhere."""

import random
from types import SimpleNamespace

import torch
from torch import nn

import trainmem as tm


class Position(torch.utils.data.Sampler):
    def __init__(self):
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def build():
    model = nn.Linear(2, 1)
    nn.init.ones_(model.weight)
    nn.init.zeros_(model.bias).requires_grad = False
    model.register_buffer("seen", torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    # The fixtures hold the scheduler's attributes in their order, and an older torch has others.
    own = vars(scheduler)
    own.pop("verbose", None)
    for name in ("_is_initial", "_get_lr_called_within_step", "_last_lr"):
        own[name] = own.pop(name, False)
    extras = {"sampler": Position(), "noise": random.Random(0)}
    return tm.Learner(model, optimizer, scheduler=scheduler, extras=extras)


class Jittery(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params, lr=0.5)
        self.rng = random.Random(1)
        self.tally = SimpleNamespace(draws=0)

    def step(self):
        self.tally.draws += 1
        self.param_groups[0]["params"][0].data += int(8 * self.rng.random()) + self.tally.draws


class Stream:
    def __init__(self):
        self.rng = random.Random(2)

    def __next__(self):
        return torch.tensor([int(8 * self.rng.random()), 1.0])


def build_with_helpers():
    """The fixtures named `no-helpers` hold two steps of this run, without its helpers."""
    model = build().model
    return tm.Learner(model, Jittery(model.parameters()), data=Stream())


def train_with_helpers(learner, folder, steps):
    recorder = tm.Recorder(folder, learner)
    for step in steps:
        learner.optimizers[0].step()
        recorder.log(step, next(learner.data))
    return learner


def train(learner, folder, steps):
    recorder = tm.Recorder(folder, learner)
    for step in steps:
        learner.extras["sampler"].at += 1
        batch = {"x": torch.tensor([step, int(8 * learner.extras["noise"].random())]).float()}
        learner.model.zero_grad()
        learner.model(batch["x"]).backward()
        learner.model.seen += 1
        learner.optimizers[0].step()
        learner.schedulers[0].step()
        recorder.log(step, batch)
    return learner
