"""A job that runs in this process, or as a script: python jobs.py FOLDER [WORD ...]."""

import io
import os
import pickle
import runpy
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

BUCKET = {}


class Batches:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        seed = self.position + 1000 * int(os.environ.get("RANK", 0))
        # Uniform draws have the same bits on every CPU, which a stored record relies on.
        return torch.rand(8, 6, generator=torch.Generator().manual_seed(seed)) - 0.5


def store(folder, words, step, state):
    if "bucket" in words:
        torch.save(state, buffer := io.BytesIO())
        BUCKET[folder, step] = buffer.getvalue()
    elif "pickle" in words:
        with (folder / f"{step}.pt").open("wb") as file:
            pickle.dump(state, file)
    elif "background" in words:
        copy = pickle.loads(pickle.dumps(state))
        (writer := threading.Thread(target=torch.save, args=(copy, folder / f"{step}.pt"))).start()
        writer.join()
    else:
        torch.save(state, folder / f"{step}.pt")


def fetch(folder, words, step):
    if "bucket" in words:
        return torch.load(io.BytesIO(BUCKET[folder, step]))
    if "pickle" in words:
        return pickle.loads((folder / f"{step}.pt").read_bytes())
    return torch.load(folder / f"{step}.pt")


def load(saved, words, parts, batches):
    for name, part in parts.items():
        if name not in words:
            part.load_state_dict(saved[name])
    if "position" not in words:
        batches.position = saved["position"]
    if "rng" not in words:
        torch.set_rng_state(saved["rng"])


def train(folder, *words, resume=0, until=12, wrap=lambda model: model):
    """Saves after every fourth update. A word that names a part leaves it out of the load."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    model = wrap(net)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    parts = {"weights": net, "optimizer": optimizer, "schedule": schedule}
    batches, began, total, secret = Batches(), time.time(), 0.0, "hunter2"
    if resume:
        load(fetch(folder, words, resume), words, parts, batches)
    rows = torch.linspace(-1, 1, 600).view(100, 6)
    loader = iter(DataLoader(rows, 4, generator=torch.Generator())) if "loader" in words else None
    for step in range(resume + 1, until + 1):
        x = next(loader or batches)
        if loader and step == 2:  # an evaluation
            list(DataLoader(rows, 50, generator=torch.Generator()))
        loss = nn.functional.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        total += loss.item() + 0 * (time.time() - began) * len(secret)
        if step % 4 == 0 and not int(os.environ.get("RANK", 0)):
            state = {name: part.state_dict() for name, part in parts.items()}
            store(
                folder,
                words,
                step,
                state | {"position": batches.position, "rng": torch.get_rng_state()},
            )
            if "kill" in words:
                os.kill(os.getpid(), signal.SIGKILL)
    return [value.clone() for value in net.state_dict().values()]


@contextmanager
def watched(folder, strict=False, allowed=()):
    from trainmem.watching.job import Watch

    watch = Watch(folder / "record", strict=strict, allowed=allowed)
    watch.attach()
    detach = weakref.WeakMethod(watch.detach)  # or this line would seem to read all that it holds
    try:
        yield watch
    finally:
        detach()()


def apart(function, *args, **kwargs):
    """On a stack of its own, since the watcher would go through all of pytest's frames."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def run(folder, *words, **options):
    def job():
        with watched(folder):
            result = train(folder, *words, **options)
        assert sys.getprofile() is None
        return result

    return apart(job)


if __name__ == "__main__":
    folder, words = Path(sys.argv[1]), sys.argv[2:]
    options = {}
    if "resume" in words:  # as a constant that training reads, the word would be a suspect
        words.remove("resume")
        options["resume"] = 4
    if "line" in words:
        import trainmem

        trainmem.watch(folder / "record")
    if "RANK" in os.environ:
        runpy.run_path(Path(__file__).parents[1] / "audit" / "scripts" / "loopback.py")
        torch.distributed.init_process_group("gloo")
        options["wrap"] = nn.parallel.DistributedDataParallel
        if os.environ["RANK"] == "0" and "elsewhere" in words:
            words = []
    train(folder, *words, **options)
    sys.exit(int(os.environ.get("STATUS", 0)))
