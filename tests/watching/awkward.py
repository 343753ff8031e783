"""Jobs that a watch could harm: python awkward.py [CASE ...]. Each runs in a fork of its own."""

import io
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter, UserDict

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CALLS = Counter()  # of the user's code


class Job:
    def __init__(self, model=None):
        self.model = model or nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(nn.Module.parameters(self.model))

    def update(self, *inputs):
        self.loss = self.model(*inputs or [torch.randn(4, 8)]).square().mean()
        self.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], "last.pt")

    def train(self, batches=((),) * 3):
        for inputs in batches:
            self.update(*inputs)
        self.save()
        return self


def exports():
    from torch.fx.experimental.proxy_tensor import make_fx

    job = Job().train()
    model, x = job.model.eval(), torch.randn(1, 8)
    print(len(list(torch.jit.trace(model, x).inlined_graph.nodes())))
    print(len(torch.export.export(model, (x,)).graph.nodes))
    print(len(torch.fx.symbolic_trace(model).graph.nodes))
    print(len(make_fx(lambda x: model(x).sum().backward())(x).graph.nodes))
    return job.train()


class Preempted(Exception):
    pass


def handlers_that_raise():
    """Nearly all of a watched job's time goes to the watch here, so that is where they strike."""

    def handler(_, frame):
        while frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("torch"):  # it swallows some errors by itself
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.001))
        else:
            raise error

    job = Job().train()
    signal.signal(signal.SIGALRM, handler)
    for error in [Preempted(), TimeoutError(), ValueError()] * 10:
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0005, 0.01))
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                job.optimizer.step()
                job.optimizer.state_dict()
                pickle.dump(None, io.BytesIO())
            print("swallowed", type(error))
        except type(error):
            pass
    print(signal.signal(signal.SIGALRM, signal.SIG_DFL) is handler)
    return job


def counted(name, function):
    def call(*args, **kwargs):
        CALLS[name] += 1
        return function(*args, **kwargs)

    return call


def code_of_the_users():
    class Buckets:
        def __iter__(self):
            return iter([random.sample(range(16), 4) for _ in range(4)])

        __len__ = counted("len", lambda self: len(list(iter(self))))

    class Batch(UserDict):
        __getitem__ = counted("item", UserDict.__getitem__)

    class Environment:
        step = None
        __getattr__ = counted("getattr", lambda self, name: random.random())

    class Net(nn.Linear):
        parameters = counted("parameters", nn.Linear.parameters)
        get_extra_state = counted("extra state", lambda self: 0)
        set_extra_state = None

    class Schedule(torch.optim.lr_scheduler.StepLR):
        state_dict = counted("state", torch.optim.lr_scheduler.StepLR.state_dict)

    job = Job(Net(8, 1))
    job.others = Environment(), Schedule(job.optimizer, 5)
    rows = list(torch.randn(16, 8))
    loader = DataLoader(rows, batch_sampler=Buckets(), collate_fn=lambda x: Batch(x=torch.stack(x)))
    for _ in range(3):
        job.train([batch["x"]] for batch in loader)
    print(sorted(CALLS.items()))
    return job


class Hooks(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        functions = (torch.load, torch.autograd.backward, nn.Module.state_dict)
        files = [function.__code__.co_filename for function in functions]
        return torch.randn(8), bool(sys.getprofile()) or "trainmem" in str(files)


def workers():
    job = Job()
    for method in ("fork", "spawn", "fork"):
        options = {"multiprocessing_context": method, "worker_init_fn": np.random.seed}
        rows, has_hooks = zip(*DataLoader(Hooks(), num_workers=1, **options), strict=True)
        job.train([row] for row in rows)
        print(any(has_hooks))
    return job


def unusual_tensors():
    class Graph(nn.Linear):
        def forward(self, x, edges):
            return torch.sparse.mm(edges, torch.sparse.mm(self.edges, super().forward(x)))

    nodes = 300_000  # dense, this matrix would take 360 GB
    edges = torch.sparse_coo_tensor(torch.randint(nodes, (2, 99)), torch.ones(99), (nodes, nodes))
    job = Job(Graph(8, 1))
    job.model.register_buffer("edges", edges)
    scales, zeros = torch.ones(128), torch.zeros(128, dtype=torch.long)
    job.quantized = torch.quantize_per_channel(torch.randn(128, 99), scales, zeros, 0, torch.qint8)
    job.nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    job.overwritten = torch.ones(3)
    torch._C._set_storage_access_error_msg(job.overwritten, "overwritten by a CUDA graph")
    batches = [(torch.randn(nodes, 8), edges)] * 2
    return job.train(batches).train(batches)


def an_error_in_the_backward_pass():
    job = Job().train()
    handle = job.model[0].weight.register_hook(lambda _: 1 / 0)
    try:
        job.update()
    except ZeroDivisionError:
        print("caught")
    handle.remove()
    return job.train()


def joins_all_threads():
    job = Job().train()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(1)
        print("alive", thread.is_alive())
    return job


def fine_tunes():
    job = Job()
    job.model.load_state_dict(torch.load("last.pt")[0])
    job.update()
    return job


def starts_a_helper():
    job = Job().train()
    command = [sys.executable, __file__, "fine_tunes"]
    print("helper", subprocess.run(command, capture_output=True).stdout.split()[-1])
    return job.train()


def fails_after_its_save():
    Job().train()
    sys.exit(7)


def run(name):
    random.seed(0)
    torch.manual_seed(0)
    job = globals()[name]()
    print([weight.sum().item().hex() for weight in nn.Module.parameters(job.model)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    import torch._dynamo  # once, for all forks

    for case in sys.argv[1:]:
        print("case", case, flush=True)
        if not (child := os.fork()):
            run(case)
            break
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
