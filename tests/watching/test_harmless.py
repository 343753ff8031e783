"""The job comes first: watching changes nothing, and no error of ours reaches it."""

import gc
import shutil
import signal
import sys
import tracemalloc
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from watching.jobs import apart, run, train, watched

from trainmem.observe.tracking.save_calls import SaveCalls
from trainmem.observe.tracking.updates import UpdateTracker
from trainmem.watching import batches, job, loaders, resumes, rows, saves, store, survey, telling
from trainmem.watching.life import Life


def same(first, second):
    return all(map(torch.equal, first, second))


def two_starts(folder, start, *words):
    folder.mkdir()
    start(folder, *words, until=5)
    return start(folder, *words, resume=4, until=9)


HOOKS = [
    *((job.Watch, name) for name in ("before_backward", "on_step", "before_save", "after_save")),
    *((job.Watch, name) for name in ("before_reading", "after_loading", "on_seed")),
    *((UpdateTracker, name) for name in ("_before_backward", "close", "_start")),
    (SaveCalls, "_save_of"),
    (loaders._Epoch, "__init__"),
    (batches.Batches, "take"),
    (rows.Sampler, "fill"),
    (saves.Saves, "keep_update"),
    (store.RankStore, "keep_moment"),
    (survey.Survey, "search"),
    (resumes.Examination, "findings"),
    (telling.Teller, "tell"),
]


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    # A new thread has its own number of OpenMP threads, and so its own rounding.
    folder = tmp_path_factory.mktemp("plain") / "job"
    return apart(two_starts, folder, train, "loader", "background")


@pytest.mark.parametrize(("owner", "name"), HOOKS, ids=[name for _, name in HOOKS])
def test_a_failure_in_any_hook_costs_one_warning(
    tmp_path, monkeypatch, capsys, unwatched, owner, name
):
    def fail(*args, **kwargs):
        monkeypatch.undo()
        raise RuntimeError("injected")

    monkeypatch.setattr(owner, name, fail)
    assert same(two_starts(tmp_path / "job", run, "loader", "background"), unwatched)
    assert capsys.readouterr().err.count("Watching has stopped") == 1


def test_a_vanished_disk_costs_one_warning(tmp_path, capsys):
    def vanish(model):
        def remove(*_):
            if (tmp_path / "record" / "saves").exists():
                shutil.rmtree(tmp_path / "record")

        model.register_forward_hook(remove)
        return model

    assert same(run(tmp_path, wrap=vanish), apart(train, tmp_path))
    assert capsys.readouterr().err.count("Watching has stopped") == 1


@pytest.mark.parametrize("compiled", ["model", "whole step"])
def test_compiled_code_is_compiled_as_often_and_gives_the_same(tmp_path, compiled):
    def job_with(counter):
        torch._dynamo.reset()
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        model = torch.compile(net, backend=counter, fullgraph=True) if compiled == "model" else net

        def step(x):
            model(x).sum().backward()
            optimizer.step()
            net.zero_grad()

        step = step if compiled == "model" else torch.compile(step, backend=counter)
        for update in range(1, 7):
            step(torch.randn(3, 4))
            if update % 2 == 0:
                torch.save([net.state_dict(), optimizer.state_dict()], tmp_path / "last.pt")
                with torch.no_grad():
                    model(torch.ones(3, 4))
        return list(net.parameters()), (counter.frame_count, counter.op_count)

    weights, counts = job_with(CompileCounter())
    watched_weights, watched_counts = apart(watched(tmp_path)(job_with), CompileCounter())
    assert same(weights, watched_weights) and counts == watched_counts
    assert len((tmp_path / "record" / "steps.jsonl").read_text().splitlines()) == 6
    assert len(list((tmp_path / "record" / "saves").glob("*-update.json"))) == 2


def test_memory_stays_flat_and_a_state_dict_at_every_update_is_no_save(tmp_path):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sizes = []

    @watched(tmp_path)
    def job():
        for update in range(1, 501):
            model(torch.ones(2)).square().backward()
            optimizer.step()
            optimizer.state_dict()
            if update == 50:
                tracemalloc.start()
            if update % 100 == 0:
                sys._clear_type_cache()  # which keeps up to 4,096 names of attributes alive
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])

    apart(job)
    tracemalloc.stop()
    # A leak grows in every stretch, and a cache in some. This is less than one number an update.
    assert min(later - size for size, later in pairwise(sizes)) < 100 * 24
    assert len(list((tmp_path / "record" / "saves").glob("*-save.json"))) == 1


def test_a_handler_runs_once_our_own_work_is_done_and_its_error_is_the_jobs(tmp_path, monkeypatch):
    def handler(*_):
        torch.save(model.state_dict(), tmp_path / "last.pt")
        raise TimeoutError

    def interrupted(*args):
        signal.raise_signal(signal.SIGUSR1)
        return rates_now(*args)

    rates_now = rows.rates_now
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watched(tmp_path):
        previous = signal.signal(signal.SIGUSR1, handler)
        model(torch.ones(2)).backward()
        optimizer.step()
        monkeypatch.setattr("trainmem.watching.run.rates_now", interrupted)
        model(torch.ones(2)).backward()
        with pytest.raises(TimeoutError):
            optimizer.step()
        assert signal.signal(signal.SIGUSR1, previous) is handler
    assert [save["step"] for save in Life(tmp_path / "record").to_dict()["saves"]] == [2]
