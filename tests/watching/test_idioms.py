"""Unusual but correct jobs get no alarm, and faults beside a save and an exit get no yes."""

import copy
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn
from watching.jobs import apart, watched

from trainmem.watching.life import Life


class Job:
    """It saves after every second update."""

    saved = ("model", "optimizer")

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(70, 70), nn.BatchNorm1d(70), nn.Dropout(0.2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.step = 0

    def backward(self):
        self.optimizer.zero_grad()
        x = torch.linspace(0, 1 + self.step, 280).view(4, 70).sin()
        self.model(x).sub(x).square().mean().backward()

    def update(self):
        self.backward()
        self.optimizer.step()

    def save(self, path):
        state = {name: getattr(self, name).state_dict() for name in self.saved}
        torch.save((state, self.step, torch.get_rng_state()), path)

    def after_save(self):
        pass

    def load(self, path):
        state, self.step, generator = torch.load(path)
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])
        torch.set_rng_state(generator)
        return self


def train(folder, kind, args):
    with watched(folder):
        job = kind()
        if args.resume:
            job = job.load(folder / "last.npz")
        while job.step < 9:
            job.update()
            job.step += 1
            if job.step in (2, 4):
                job.save(folder / "last.npz")
            if job.step == args.stop:
                return
            if job.step % 2 == 0:
                job.after_save()


def verdict(folder, kind, stop):
    apart(train, folder, kind, Namespace(resume=False, stop=stop))
    apart(train, folder, kind, Namespace(resume=True, stop=None))
    (resume,) = Life(folder / "record").to_dict()["resumes"]
    return resume


class Sharpness(Job):
    def update(self):
        self.backward()
        home = [weight.detach().clone() for weight in self.model.parameters()]
        for weight in self.model.parameters():
            weight.data.add_(weight.grad)
        self.backward()
        for weight, place in zip(self.model.parameters(), home, strict=True):
            weight.data.copy_(place)
        self.optimizer.step()


class PickledWhole(Job):
    def save(self, path):
        self.generator = torch.get_rng_state()
        torch.save(self, path)

    def load(self, path):
        job = torch.load(path, weights_only=False)
        torch.set_rng_state(job.generator)
        return job


class AsArrays(Job):
    def __init__(self):
        super().__init__()
        self.model = self.model[0]
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)

    def save(self, path):
        weight, bias = (weight.detach().numpy() for weight in self.model.parameters())
        np.savez(path, weight=weight, bias=bias, step=self.step)

    def load(self, path):
        with np.load(path) as arrays:
            self.model.weight.data = torch.tensor(arrays["weight"])
            self.model.bias.data = torch.tensor(arrays["bias"])
            self.step = int(arrays["step"])
        return self


class ScheduleWithAnOffset(Job):
    def __init__(self):
        super().__init__()
        self.plan(0)

    def plan(self, done):
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 1 / (1 + step + done)
        )

    def update(self):
        super().update()
        self.schedule.step()

    def load(self, path):
        super().load(path).plan(self.step)
        return self


class MomentumEncoder(Job):
    saved = ("model", "optimizer", "encoder")

    def __init__(self):
        super().__init__()
        self.encoder = copy.deepcopy(self.model[0]).requires_grad_(False)

    def backward(self):
        self.encoder.weight.lerp_(self.model[0].weight.detach(), 0.1)
        super().backward()


class StepsAfterItsSave(Job):
    saved = ("model", "optimizer", "schedule")

    def __init__(self):
        super().__init__()
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [9])

    def after_save(self):
        self.schedule.step()


class DrawsInItsSetUp(Job):
    def load(self, path):
        state, self.step, generator = torch.load(path)
        torch.set_rng_state(generator)
        nn.Linear(3, 3)
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])
        return self


class DrawsAfterItsLoad(Job):
    def load(self, path):
        super().load(path)
        torch.rand(3)
        return self


class TriesAPass(Job):
    def load(self, path):
        super().load(path)
        with torch.no_grad():
            self.model[:2](torch.ones(2, 70))
        return self


class TriesAPassThatNothingCounts(TriesAPass):
    def __init__(self):
        super().__init__()
        self.model[1] = nn.utils.parametrizations.spectral_norm(nn.Linear(70, 70))
        self.model[1].parametrizations.weight.original.requires_grad_(False)


class Replays(Job):
    def __init__(self):
        super().__init__()
        self.replay = Namespace(rows=np.zeros((9, 70), "f4"), filled=0)

    def backward(self):
        self.optimizer.zero_grad()
        self.replay.rows[self.replay.filled] = self.step + 1
        self.replay.filled += 1
        x, weights = torch.tensor(self.replay.rows[:4]), torch.ones(70)
        (weights * self.model(x).sub(x).square()).mean().backward()


def test_an_emptied_replay_buffer_is_lost_data(tmp_path):
    resume = verdict(tmp_path, Replays, 6)
    assert [(loss["carrier"], loss["path"]) for loss in resume["lost"]] == [("data", "job.replay")]


@pytest.mark.parametrize(
    ("kind", "stop", "expected"),
    [
        (Job, 4, "yes"),  # only the first life had a --stop
        (Job, 6, "yes"),
        (Sharpness, 6, "yes"),
        (PickledWhole, 6, "yes"),
        (AsArrays, 6, "yes"),
        (ScheduleWithAnOffset, 6, "unknown"),
        (MomentumEncoder, 2, "unknown"),
        (MomentumEncoder, 4, "unknown"),
        (MomentumEncoder, 6, "yes"),
    ],
)
def test_a_correct_job(tmp_path, kind, stop, expected):
    assert verdict(tmp_path, kind, stop)["restored"] == expected


@pytest.mark.parametrize(
    ("kind", "stop", "expected", "path"),
    [
        (StepsAfterItsSave, 4, "unknown", "job.schedule"),
        (DrawsInItsSetUp, 2, "unknown", "torch.default_generator"),
        (DrawsInItsSetUp, 4, "no", "torch.default_generator"),
        (DrawsAfterItsLoad, 4, "unknown", "torch.default_generator"),
        (TriesAPass, 4, "unknown", "job.model"),
        (TriesAPassThatNothingCounts, 6, "unknown", "job.model"),
    ],
)
def test_a_fault_though_all_was_loaded(tmp_path, kind, stop, expected, path):
    resume = verdict(tmp_path, kind, stop)
    assert resume["restored"] == expected
    assert path in str([resume["lost"], resume["not_compared"]])


class EvaluatesAfterItsSave(Job):
    def after_save(self):
        print(list(torch.utils.data.DataLoader([1, 2])))


class CountsAfterItsSave(Job):
    def __init__(self):
        super().__init__()
        self.rounds = 0

    def after_save(self):
        self.rounds += 1

    def backward(self):
        self.model[2].p = self.rounds / 10
        super().backward()


class LogsAfterItsSave(StepsAfterItsSave):
    def after_save(self):
        self.optimizer.zero_grad()
        self.shown = self.schedule.get_last_lr()
        print(self.shown)


class Previews(Job):
    def __init__(self):
        super().__init__()
        self.previews = torch.Generator().manual_seed(0)

    def update(self):
        print(torch.rand(1, generator=self.previews))
        super().update()


class EncodesWithStatistics(MomentumEncoder):
    def __init__(self):
        super().__init__()
        self.encoder = copy.deepcopy(self.model).requires_grad_(False)

    def backward(self):
        self.encoder[0].weight.lerp_(self.model[0].weight.detach(), 0.1)
        self.encoder[:2](torch.eye(70))
        Job.backward(self)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros((), dtype=torch.long), persistent=False)

    def forward(self, x):
        self.rows += len(x)
        return x


class LogsABuffer(Job):
    def __init__(self):
        super().__init__()
        self.model.append(Tally())

    def after_save(self):
        print(self.model[3].rows)


@pytest.mark.parametrize(
    ("kind", "stop", "open_path"),
    [
        (StepsAfterItsSave, 2, "job.schedule"),
        (EvaluatesAfterItsSave, 2, "torch"),
        (CountsAfterItsSave, 2, "job.rounds"),
        (LogsAfterItsSave, 2, None),
        (Previews, 2, None),
        (TriesAPassThatNothingCounts, 2, "job.model"),
        (EncodesWithStatistics, 2, "job.encoder"),
        (LogsABuffer, 2, None),
        (LogsABuffer, 6, None),
    ],
)
def test_what_follows_a_first_save_is_read_from_the_source(tmp_path, kind, stop, open_path):
    resume = verdict(tmp_path, kind, stop)
    assert resume["restored"] == ("unknown" if open_path else "yes")
    assert not open_path or open_path in resume["not_compared"][0]


@pytest.mark.parametrize(("first", "expected"), [(2, "unknown"), (3, "yes")])
def test_a_round_that_is_made_twice(tmp_path, first, expected):
    def job(start):
        with watched(tmp_path):
            job = Job().load(tmp_path / "last.npz") if start else Job()
            for number in range(start, 5):
                job.update()
                if number == 2:
                    job.save(tmp_path / "last.npz")
                    return

    apart(job, 0)
    apart(job, first)
    assert Life(tmp_path / "record").to_dict()["resumes"][0]["restored"] == expected


class Cycle:
    def __init__(self):
        self.rows, self.size, self.at = torch.linspace(0, 9, 560).view(8, 70).sin(), 4, 0

    def __next__(self):
        self.at = self.at % len(self.rows) + self.size
        return self.rows[self.at - self.size : self.at].clone()


class WrapsAtItsSave(Job):
    def __init__(self):
        super().__init__()
        self.batches = Cycle()

    def backward(self):
        self.optimizer.zero_grad()
        x = next(self.batches)
        self.model(x).sub(x).square().mean().backward()

    def load(self, path):
        self.batches.at = 8
        return super().load(path)


class WrapsAndLosesItsMasks(WrapsAtItsSave):
    def load(self, path):
        state, self.step, _ = torch.load(path)
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])
        self.batches.at = 8
        return self


@pytest.mark.parametrize("kind", [WrapsAtItsSave, WrapsAndLosesItsMasks])
def test_a_fixed_order_that_wraps_at_the_save_is_no_lost_data(tmp_path, kind):
    resume = verdict(tmp_path, kind, 2)
    lost = [loss["carrier"] for loss in resume["lost"]]
    assert (lost, resume["rows"]) == ([] if kind is WrapsAtItsSave else ["rng"], None)


@pytest.mark.parametrize(("first", "expected"), [(0, "unknown"), (1, "yes")])
def test_a_save_at_a_loaders_last_batch_ends_the_epochs_round_too(tmp_path, first, expected):
    def job(resumes, start):
        with watched(tmp_path):
            job = Job().load(tmp_path / "last.npz") if resumes else Job()
            loader = torch.utils.data.DataLoader([1, 1])
            for _epoch in range(start, 2):
                for _ in loader:
                    job.update()
                    job.step += 1
                    if job.step % 2 == 0:
                        job.save(tmp_path / "last.npz")
                        return

    apart(job, False, 0)
    apart(job, True, first)
    assert Life(tmp_path / "record").to_dict()["resumes"][0]["restored"] == expected
