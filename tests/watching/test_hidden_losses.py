"""Resumes whose saved values all come back, though the training after them is another."""

import copy
import io
import threading
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from watching.jobs import apart, watched

from trainmem.watching.life import Life

WIDTH = 96  # so that a weight is too large for a sample of it to be the whole


class Job:
    saved = ("model", "optimizer")

    def __init__(self, is_faulty):
        torch.manual_seed(0)
        self.is_faulty = is_faulty
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.build()

    def build(self):
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def loss(self, x):
        return self.model(x).square().mean()

    def update(self, x):
        self.optimizer.zero_grad()
        self.loss(x).backward()
        self.optimizer.step()

    def state(self):
        return {name: getattr(self, name).state_dict() for name in self.saved}

    def load(self, state):
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])


class Assigned(Job):
    def load(self, state):
        self.model.load_state_dict(state["model"], assign=self.is_faulty)
        self.optimizer.load_state_dict(state["optimizer"])


class Rebuilt(Job):
    def load(self, state):
        if self.is_faulty:
            self.model = copy.deepcopy(self.model)
        super().load(state)


class Twins(Job):
    """Each keeps its spent gradients until its next pass."""

    def build(self):
        super().build()
        self.twin = copy.deepcopy(self.model)
        self.twin_optimizer = torch.optim.Adam(self.twin.parameters())

    def update(self, x):
        super().update(x)
        self.twin_optimizer.zero_grad()
        self.twin(x).square().mean().backward()
        self.twin_optimizer.step()

    def load(self, state):
        super().load(state)
        state = state if self.is_faulty else copy.deepcopy(state)
        self.twin.load_state_dict(state["model"])
        self.twin_optimizer.load_state_dict(state["optimizer"])


def plateau(step, length):
    return 1.0 if step < length else 0.1


class ScheduleInPartial(Job):
    saved = ("model", "optimizer", "schedule")

    def build(self):
        super().build()
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.factor(100))

    def factor(self, length):
        return partial(plateau, length=length)

    def update(self, x):
        super().update(x)
        self.schedule.step()

    def load(self, state):
        factor = self.factor(98 if self.is_faulty else 100)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)
        super().load(state)


class ScheduleInClosure(ScheduleInPartial):
    def factor(self, length):
        return lambda step: plateau(step, length)


class Anchored(Job):
    def build(self):
        super().build()
        self.anchor = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, x):
        return (self.model(x) + self.anchor(x)).square().mean()

    def load(self, state):
        super().load(state)
        if self.is_faulty:
            self.anchor.load_state_dict(state["model"])


class Scaled(Job):
    def build(self):
        super().build()
        self.scale = 0.5

    def loss(self, x):
        return self.scale * super().loss(x)

    def load(self, state):
        super().load(state)
        self.scale = 1.0 if self.is_faulty else 0.5


class Counting(Job):
    calls = 0

    def loss(self, x):
        loss = super().loss(x)
        self.calls += 1
        return loss / self.calls

    def load(self, state):
        super().load(state)
        if not self.is_faulty:
            self.calls = 2


class Functional(Job):
    def update(self, x):
        def loss(weights, row):
            return torch.func.functional_call(self.model, weights, (row,)).square().mean()

        weights = {name: each.detach() for name, each in self.model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        for name, weight in self.model.named_parameters():
            weight.grad = gradients[name].mean(0)
        self.optimizer.step()


class WithStateFromTheStart(Job):
    def build(self):
        self.model.load_state_dict(self.model.state_dict())  # as pretrained weights are
        self.optimizer = torch.optim.Adagrad(self.model.parameters())


def train(folder, kind, steps, is_faulty=False):
    with watched(folder):
        job = kind(is_faulty)
        if steps[0]:
            job.load(torch.load(folder / "last.pt"))
        for step in steps:
            job.update(torch.full((4, WIDTH), step + 1.0))
            if step == 1:
                torch.save(job.state(), folder / "last.pt")


def right_and_faulty(folder, kind, until=3):
    apart(train, folder, kind, range(until))
    apart(train, folder, kind, [2])
    apart(train, folder, kind, [2], is_faulty=True)
    return Life(folder / "record").to_dict()["resumes"]


@pytest.mark.parametrize("until", [2, 3], ids=["ends at the save", "lives on"])
@pytest.mark.parametrize(
    ("kind", "carrier"),
    [
        (Assigned, "wiring"),
        (Rebuilt, "wiring"),
        (Twins, "wiring"),
        (ScheduleInPartial, "schedule"),
        (ScheduleInClosure, "schedule"),
    ],
)
def test_only_the_fault_is_named(tmp_path, kind, carrier, until):
    right, faulty = right_and_faulty(tmp_path, kind, until)
    assert (right["restored"], faulty["restored"]) == ("yes", "no")
    assert {loss["carrier"] for loss in faulty["lost"]} == {carrier}


def test_a_fixed_copy_of_the_weights_that_has_changed_is_not_called_restored(tmp_path):
    right, faulty = right_and_faulty(tmp_path, Anchored)
    assert (right["restored"], faulty["restored"]) == ("yes", "no")
    assert [loss["path"] for loss in faulty["lost"]] == ["job.anchor"]


@pytest.mark.parametrize(("kind", "path"), [(Scaled, "job.scale"), (Counting, "job.calls")])
def test_a_setting_or_a_counter_that_differs_is_listed(tmp_path, kind, path):
    right, faulty = right_and_faulty(tmp_path, kind)
    assert path in faulty["plain_values"] and path not in right["plain_values"]


def test_a_first_run_is_no_resume_though_its_optimizer_has_state(tmp_path, capsys):
    apart(train, tmp_path, WithStateFromTheStart, range(3))
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not Life(tmp_path / "record").to_dict()["resumes"]


def test_a_model_under_torch_func_is_watched_too(tmp_path):
    right, _ = right_and_faulty(tmp_path, Functional)
    assert right["restored"] == "yes"


class ExportsFirst(Job):
    """It writes its weights, tells its scheduler the score, and only then saves everything."""

    saved = ("model", "optimizer", "schedule")

    def build(self):
        super().build()
        self.schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer)

    def state(self):
        torch.save(super().state(), io.BytesIO())
        self.schedule.step(0.5)
        return super().state()


def test_the_last_of_several_saves_after_one_update_counts(tmp_path):
    right, _ = right_and_faulty(tmp_path, ExportsFirst, until=2)
    assert right["restored"] == "yes"


class RampsUpLater(Counting):
    def loss(self, x):
        self.calls += 1
        return Job.loss(self, x) * (2 if self.calls > 4 else 1)


def test_a_verdict_gets_worse_when_a_repeated_update_goes_otherwise(tmp_path):
    apart(train, tmp_path, RampsUpLater, range(6))
    for steps in (range(2, 4), range(2, 6)):
        apart(train, tmp_path, RampsUpLater, steps, is_faulty=True)
    short, long = Life(tmp_path / "record").to_dict()["resumes"]
    assert (short["restored"], long["restored"], long["parted_at"]) == ("unknown", "no", 5)
    assert [loss["path"] for loss in long["lost"]] == ["job.calls"]


def test_a_rollback_is_judged_and_a_further_stage_is_not(tmp_path):
    @watched(tmp_path, strict=True)
    def job():
        job = Job(is_faulty=False)
        for step in range(9):
            job.update(torch.full((4, WIDTH), step + 1.0))
            if step == 1:
                torch.save(job.state(), tmp_path / "last.pt")
            if step in (3, 5, 7):
                job.load(torch.load(tmp_path / "last.pt"))
            if step == 5:
                job.optimizer.state.clear()
            if step == 7:
                job.build()

    apart(job)
    resumes = Life(tmp_path / "record").to_dict()["resumes"]
    assert [(resume["step"], resume["restored"]) for resume in resumes] == [(2, "yes"), (2, "no")]


def test_an_object_is_known_whatever_a_loop_last_called_it(tmp_path):
    def job(steps):
        with watched(tmp_path):
            torch.manual_seed(0)
            parts = [nn.Linear(3, 1), nn.Linear(2, 2), torch.amp.GradScaler("cpu")]
            parts.insert(1, torch.optim.Adam(parts[0].parameters()))
            for part in parts if steps[0] else ():
                part.load_state_dict(torch.load(tmp_path / f"{parts.index(part)}.pt"))
            for step in steps:
                parts[0](torch.ones(3)).backward()
                parts[1].step()
                parts[1].zero_grad()
                for part in parts[:3] if step == 1 else ():
                    torch.save(part.state_dict(), tmp_path / f"{parts.index(part)}.pt")
                    torch.save(parts[3].state_dict(), tmp_path / "3.pt")

    apart(job, range(3))
    apart(job, [2])
    assert [resume["restored"] for resume in Life(tmp_path / "record").to_dict()["resumes"]] == [
        "yes"
    ]


class WarmsUp(Job):
    """As a job does that compiles its model, or captures a graph, before it trains."""

    def warm_up(self):
        self.loss(torch.zeros(4, WIDTH)).backward()
        self.optimizer.zero_grad()

    def load(self, state):
        self.warm_up()
        super().load(state)
        self.warm_up()
        if self.is_faulty:
            self.optimizer.state.clear()


@pytest.mark.parametrize("until", [2, 3], ids=["ends at the save", "lives on"])
def test_a_pass_that_only_warms_up_does_not_count(tmp_path, until):
    right, faulty = right_and_faulty(tmp_path, WarmsUp, until)
    assert right["restored"] == "yes"
    assert [loss["carrier"] for loss in faulty["lost"]] == ["optimizer"]


class CastsItsCount(Job):
    def load(self, state):
        super().load(state)
        for slots in self.optimizer.state.values() if self.is_faulty else ():
            slots["step"] = slots["step"].bfloat16()


def test_the_one_slot_that_differs_is_named(tmp_path):
    right, faulty = right_and_faulty(tmp_path, CastsItsCount)
    assert right["restored"] == "yes"
    assert [loss["path"] for loss in faulty["lost"]] == ["job.optimizer.step"]


class ReportsAStaleCopy(Job):
    def build(self):
        super().build()
        self.live = self.reported = {"position": 0}

    def update(self, x):
        self.live["position"] += 1
        super().update(x)

    def state(self):
        return super().state() | {"data": dict(self.reported)}

    def load(self, state):
        super().load(state)
        self.live = dict(state["data"])
        if not self.is_faulty:
            self.reported = self.live


def test_a_second_name_that_the_load_leaves_stale_is_no_yes(tmp_path):
    right, faulty = right_and_faulty(tmp_path, ReportsAStaleCopy)
    assert (right["restored"], faulty["restored"]) == ("yes", "unknown")
    assert faulty["plain_values"] == ["job.reported['position']"]


class Compresses(Job):
    """Only torch reads the state of a hook of DDP's, so the script's source shows no use of it."""

    def build(self):
        super().build()
        self.hook = PowerSGDState(None)

    def update(self, x):
        super().update(x)
        self.hook.maybe_increase_iter(SimpleNamespace(is_last=lambda: True))
        self.hook.total_numel_after_compression += 1

    def load(self, state):
        super().load(state)
        self.hook.iter = 0 if self.is_faulty else 2


def test_the_state_of_a_communication_hook_is_watched(tmp_path):
    right, faulty = right_and_faulty(tmp_path, Compresses)
    assert (right["restored"], faulty["plain_values"]) == ("yes", ["job.hook.iter"])


def test_a_background_save_of_later_weights_is_known_by_its_writers_folder(tmp_path):
    class Late(dcp.FileSystemWriter):
        def stage(self, state_dict):
            return state_dict

        def write_data(self, plan, planner):
            has_trained_on.wait()
            return super().write_data(plan, planner)

    @watched(tmp_path)
    def first():
        job = Job(is_faulty=False)
        job.update(torch.ones(4, WIDTH))
        saving = dcp.async_save(job.model.state_dict(), storage_writer=Late(tmp_path / "last"))
        saving.add_done_callback(lambda _: is_written.set())
        job.update(torch.ones(4, WIDTH))
        has_trained_on.set()
        is_written.wait()

    def resume():
        with watched(tmp_path):
            job = Job(is_faulty=False)
            dcp.load(weights := job.model.state_dict(), checkpoint_id=tmp_path / "last")
            job.model.load_state_dict(weights)
            job.update(torch.ones(4, WIDTH))

    has_trained_on, is_written = threading.Event(), threading.Event()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apart(first)
        apart(resume)
    (verdict,) = Life(tmp_path / "record").to_dict()["resumes"]
    assert verdict["lost"][0]["carrier"] == "weights"
