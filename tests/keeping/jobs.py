"""Jobs that save weights, optimizer and progress, and nothing else.

`python jobs.py FOLDER PLAN` makes each run of the JSON plan in a fork of its own, and prints what
they printed. A job saves after update 13, which is in mid-epoch, or else after its second epoch.
"""

import atexit
import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    WeightedRandomSampler,
    get_worker_info,
)

from trainmem.keeping.choice import parse_kept
from trainmem.keeping.keeper import Keeper
from trainmem.keeping.shelf import Shelf
from trainmem.observe.listener import Listener
from trainmem.observe.observer import Observer

ROWS, BATCH, UPDATES = 40, 4, 34
X = torch.linspace(-2, 2, ROWS * 6).reshape(ROWS, 6).mul(7).sin()
JITTER = np.random.default_rng(5)
run = SimpleNamespace(workers=0, stop=False, resume=False, save_at=13, rows=ROWS, file="last.pt")


def augmented(row):
    noise = random.gauss(0, 0.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(6)
    return X[row % ROWS] + noise


class Rows(Dataset):
    def __init__(self, count=None):
        self.count = count or run.rows

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return augmented(row)


class RowsWithGenerators(Rows):
    def __init__(self):
        super().__init__()
        self.transforms = [SimpleNamespace(rng=random.Random(3))]

    def __getitem__(self, row):
        return X[row] + self.transforms[0].rng.random() + float(JITTER.normal())


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        buffer = []
        for row in range(worker.id, run.rows, worker.num_workers) if worker else range(run.rows):
            buffer.append(augmented(row + run.rows))
            if len(buffer) == 9:
                yield buffer.pop(random.randrange(9))
        yield from buffer


class StreamWithState(IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < ROWS:
            self.place += 1
            if run.resume and not run.job.trained:
                print("read", self.place, flush=True)
            yield augmented(self.place)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StreamWithBrokenState(Stream):
    def state_dict(self):
        raise NotImplementedError

    load_state_dict = None


class CountsItsEpochs(Sampler):
    """It shuffles its list in place, so each order depends on all earlier ones."""

    def __init__(self):
        self.order = list(range(ROWS))
        self.rounds = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.rounds += 1
        random.Random(self.rounds).shuffle(self.order)
        return iter(self.order)


class DrawsEachBatch:
    def __iter__(self):
        return (torch.randint(ROWS, (BATCH,)).tolist() for _ in range(10))


class Job:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.3), nn.Linear(12, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.done = 0
        self.trained = False
        run.job = self

    def load(self):
        if run.resume:
            weights, moments, self.done = torch.load(run.file)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(moments)
        return self

    def save(self, file=None):
        draft = Path(run.file).with_name("draft")
        torch.save([self.model.state_dict(), self.optimizer.state_dict(), self.done], draft)
        draft.replace(file or run.file)
        if run.stop:
            sys.stdout.flush()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for worker in multiprocessing.active_children():
                worker.kill()
            os._exit(0)

    def backward(self, inputs, weight=1.0):
        self.trained = True
        target = inputs.sum(1, keepdim=True) + 0.1 * torch.randn(len(inputs), 1)
        (weight * (self.model(inputs) - target).square().mean()).backward()

    def step(self, saves=True):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1
        if saves and self.done == run.save_at:
            self.save()

    def update(self, inputs, weight=1.0, saves=True):
        self.backward(inputs, weight)
        self.step(saves)

    def evaluate(self, loader):
        self.model.eval()
        with torch.no_grad():
            for inputs in loader:
                self.model(inputs)
        self.model.train()

    def train(self, batches):
        for inputs in itertools.islice(batches, UPDATES - self.done):
            self.update(inputs)
        return self


def loader_of(dataset=None, **options):
    options = {"shuffle": True} if dataset is None and not options else options
    size = {} if "batch_sampler" in options else {"batch_size": BATCH}
    return DataLoader(dataset or Rows(), num_workers=run.workers, **size, **options)


def endless(loader):
    while True:
        yield from loader


def by_steps(loader):
    return Job().load().train(endless(loader))


def plain():
    return by_steps(loader_of())


def persistent():
    return by_steps(loader_of(shuffle=True, persistent_workers=True))


def spawned():
    job, loader = Job().load(), loader_of(shuffle=True, multiprocessing_context="spawn")
    run.save_at = 3
    for inputs in itertools.islice(loader, 6 - job.done):
        job.update(inputs)
    return job


def generator_of_its_own():
    return by_steps(loader_of(shuffle=True, generator=torch.Generator().manual_seed(1)))


def generators_in_the_data_set():
    return by_steps(loader_of(RowsWithGenerators(), shuffle=True))


def weighted():
    return by_steps(loader_of(sampler=WeightedRandomSampler(range(1, ROWS + 1), ROWS)))


def sampler_with_a_past():
    return by_steps(loader_of(sampler=CountsItsEpochs()))


def sampler_that_draws_late():
    return by_steps(loader_of(batch_sampler=DrawsEachBatch()))


def stream():
    return by_steps(loader_of(Stream()))


def stream_with_state():
    return by_steps(loader_of(StreamWithState()))


def stream_with_broken_state():
    return by_steps(loader_of(StreamWithBrokenState()))


def loader_for_each_epoch():
    return Job().load().train(inputs for _ in itertools.count() for inputs in loader_of())


def begun_before_the_load():
    job, loader = Job(), loader_of()
    first = iter(loader)
    return job.load().train(itertools.chain(first, endless(loader)))


def peeks():
    job, loader = Job().load(), loader_of()
    assert next(iter(loader)).shape == (BATCH, 6)
    return job.train(endless(loader))


def takes_statistics_first():
    job, loader = Job().load(), loader_of([X[row] for row in range(ROWS)], shuffle=True)
    mean = sum(inputs.double().sum() for inputs in loader).round(decimals=4).item() / ROWS
    return job.train(inputs - mean for inputs in endless(loader))


def probes_its_memory():
    job = Job().load()
    job.backward(torch.zeros(BATCH, 6))
    job.optimizer.zero_grad()
    return job.train(endless(loader_of()))


def seeds_each_epoch():
    job, generator = Job().load(), torch.Generator()
    loader = loader_of(shuffle=True, generator=generator)
    for epoch in range(job.done // 10, 3):
        torch.manual_seed(epoch)
        generator.manual_seed(epoch)
        for inputs in loader:
            job.update(inputs, saves=False)
        if not epoch:
            job.save()
    return job


def cycles():
    return Job().load().train(itertools.cycle(loader_of()))


def warms_up_from_zero():
    job = Job().load()
    for inputs in itertools.islice(endless(loader_of()), UPDATES - job.done):
        job.optimizer.param_groups[0]["lr"] = job.done / 1000
        job.update(inputs)
    return job


def draws_batches_of_any_size():
    job = Job().load()
    while job.done < UPDATES:
        inputs = torch.randn(run.rows, 6)
        job.model(inputs).view(run.rows).sum().backward()
        job.step()
    return job


def two_loaders():
    job = Job().load()
    pairs = zip(endless(loader_of()), endless(loader_of(Rows(28), shuffle=True)), strict=True)
    return job.train(map(torch.cat, pairs))


def twin_loaders():
    job = Job().load()
    return job.train(map(torch.cat, zip(endless(loader_of()), endless(loader_of()), strict=True)))


def fetches_ahead():
    def ahead(loader):
        batches = iter(loader)
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held

    loader = loader_of()
    return Job().load().train(inputs for _ in itertools.count() for inputs in ahead(loader))


def accumulates():
    job, batches = Job().load(), endless(loader_of())
    while job.done < UPDATES:
        for inputs in [next(batches) for _ in range(3)]:
            job.backward(inputs)
        job.step()
    return job


def accumulates_as_it_fetches():
    job, batches = Job().load(), endless(loader_of())
    while job.done < UPDATES:
        for _ in range(3):
            job.backward(next(batches))
        job.step()
    return job


def skips_by_itself():
    job, loader = Job().load(), loader_of(sampler=DistributedSampler(Rows(), 1, 0))
    first_epoch, skipped = divmod(job.done, len(loader))
    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for number, inputs in enumerate(loader):
            if epoch > first_epoch or number >= skipped:
                job.update(inputs)
    return job


def skips_from_the_very_start():
    job = Job().load()
    return job.train(itertools.islice(endless(loader_of()), job.done, None))


def saves_after_its_fetch():
    job = Job().load()
    for inputs in itertools.islice(endless(loader_of()), UPDATES - job.done):
        if job.done == run.save_at and not run.resume:
            job.save()
        job.update(inputs, saves=False)
    return job


def leaves_its_loop_to_save():
    job = Job().load()
    for inputs in itertools.islice(endless(loader_of()), UPDATES - job.done):
        job.update(inputs, saves=False)
        if job.done == run.save_at and run.stop:
            break
    job.save()
    return job


def by_epochs(evaluates_first, limit=None, **options):
    job = Job().load()
    loader, held_out = loader_of(shuffle=True, **options), loader_of(Rows(8), **options)
    for epoch in range(job.done // (limit or 10), 4):
        for inputs in itertools.islice(loader, limit):
            job.update(inputs, saves=False)
        if evaluates_first:
            job.evaluate(held_out)
        if epoch == 1:
            job.save()
        if not evaluates_first:
            job.evaluate(held_out)
    return job


def evaluates_and_saves():
    return by_epochs(True)


def saves_and_evaluates():
    return by_epochs(False)


def persistent_epochs():
    return by_epochs(True, persistent_workers=True)


def short_persistent_epochs():
    return by_epochs(True, limit=3, persistent_workers=True)


def draws_its_batches():
    job, rng = Job().load(), np.random.default_rng(0)
    projection = torch.randn(6, 6)  # after the load, and yet the same in each run
    while job.done < UPDATES:
        inputs = X[rng.integers(ROWS, size=BATCH)] @ projection + torch.rand(BATCH, 6)
        job.update(inputs)
    return job


def draws_ahead():
    job = Job().load()
    inputs = torch.randn(BATCH, 6)
    while job.done < UPDATES:
        if job.done == run.save_at:
            job.evaluate(torch.randn(2, BATCH, 6))
            job.save()
        loss = job.model(inputs).square().mean()
        inputs = torch.randn(BATCH, 6)
        loss.backward()
        job.step(saves=False)
    return job


def draws_and_evaluates_after_its_save():
    job = Job().load()
    while job.done < UPDATES:
        inputs, target = torch.randn(BATCH, 6), torch.randn(BATCH, 1)
        (job.model(inputs) - target).square().mean().backward()
        job.step()
        if job.done == run.save_at:
            job.evaluate(torch.randn(2, BATCH, 6))
    return job


def compiled():
    job = Job().load()
    job.model = torch.compile(job.model, backend="eager")
    for inputs in (torch.randn(BATCH, 6) for _ in range(UPDATES - job.done)):
        job.update(inputs, saves=False)
        if job.done == run.save_at:
            compiled_model, job.model = job.model, job.model._orig_mod
            job.save()
            job.model = compiled_model
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    return job


def draws_its_way_back():
    job = Job().load()
    for number in range(UPDATES):
        inputs = torch.randn(BATCH, 6)
        if number >= job.done:
            job.update(inputs)
    return job


def small_values():
    job = Job()
    job.model.register_buffer("mean", torch.zeros(6), persistent=False)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(job.optimizer, UPDATES)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    progress = {"seen": 0}
    job.load()
    for inputs in itertools.islice(endless(loader_of()), UPDATES - job.done):
        progress["seen"] += 1
        job.model.mean.lerp_(inputs.mean(0), 0.1)
        loss = job.model(inputs - job.model.mean).square().mean() * progress["seen"]
        scaler.scale(loss * scaler.get_scale() ** 0.1).backward()
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
        scheduler.step()
        job.done += 1
        if job.done == run.save_at:
            job.save()
    return job


def saves_often():
    job = Job().load()
    for inputs in itertools.islice(endless(loader_of()), UPDATES - job.done):
        job.update(inputs, saves=False)
        if job.done % 6 == 0:
            run.stop = job.done == run.save_at
            job.save(f"{job.done}.pt")
    return job


def shows_its_rows():
    job = Job().load()
    loader = loader_of([(X[row], row) for row in range(ROWS)], shuffle=True)
    for inputs, rows in itertools.islice(endless(loader), 20 - job.done):
        print("rows", rows.tolist(), flush=True)
        job.update(inputs)
    return job


def say(text):
    print(text, flush=True)


def make(case, keep, options):
    torch.set_num_threads(1)  # after the fork, or two threads would race to rebuild its pool
    vars(run).update(options)
    if keep:
        listener = Listener()
        listener.on_error = traceback.print_exception
        (observer := Observer(listener, None, passes=False)).attach()
        shelf = Shelf(Path("kept"), most=4)
        Keeper(parse_kept(keep), shelf, Path("kept/request"), observer, say).attach(listener)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    weights = nn.utils.parameters_to_vector(globals()[case]().model.parameters())
    print("weights", hashlib.sha256(weights.detach().numpy()).hexdigest(), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    import torch._dynamo  # once, for all forks

    gc.freeze()
    outputs = []
    for folder, *plan in json.loads(sys.argv[2]):
        (home := Path(sys.argv[1], folder)).mkdir(parents=True, exist_ok=True)
        with (home / "output").open("w") as output:
            if not (child := os.fork()):
                os.chdir(home)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                make(*plan)
                atexit._run_exitfuncs()
                os._exit(0)  # without Python's slow teardown
        os.waitpid(child, 0)
        outputs.append((home / "output").read_text())
    print(json.dumps(outputs))
