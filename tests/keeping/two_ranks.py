"""`python two_ranks.py STYLE KILLS`: a job under DDP, of which only the first rank saves.

It runs once without a watch. Then it runs with --keep, and is killed at random moments and started
again until it ends. This prints the weights of both, and the number of kills.
"""

import atexit
import gc
import hashlib
import itertools
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torch.distributed as dist
from job_parts import BATCH, Job, Rows, run
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import trainmem as tm
import trainmem.watching.job

STYLE, KILLS = sys.argv[1], int(sys.argv[2])
UPDATES, SAVE_EVERY = 12 * KILLS, 3


def batches(rank, done):
    if STYLE == "draws":
        return (torch.randn(BATCH, 6) for _ in itertools.count())
    sampler = DistributedSampler(Rows(), 2, rank)
    loader = DataLoader(Rows(), BATCH, sampler=sampler, num_workers=int(STYLE == "workers"))

    def epochs():
        for epoch in itertools.count(done // len(loader)):
            sampler.set_epoch(epoch)
            yield from loader

    return epochs()


def train(rank, life, kill):
    torch.set_num_threads(1)
    store = Path(f"store-{life}").absolute()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    run.resume = Path("last.pt").exists()
    job = Job().load()
    plain = job.model
    job.model = nn.parallel.DistributedDataParallel(plain)
    torch.manual_seed(rank + 1)
    random.seed(rank)
    np.random.seed(rank)
    source = batches(rank, job.done)
    for number in range(UPDATES - job.done):
        job.update(next(source), saves=False)
        if not rank and kill and number == kill[0]:
            threading.Timer(kill[1], os.killpg, (0, signal.SIGKILL)).start()
        if not rank and kill and number == kill[0] + 5:
            os.killpg(0, signal.SIGKILL)  # so that a fast machine leaves work for each life
        if not rank and job.done % SAVE_EVERY == 0:
            torch.save([plain.state_dict(), job.optimizer.state_dict(), job.done], "draft")
            Path("draft").replace("last.pt")
    if not rank:
        weights = nn.utils.parameters_to_vector(plain.parameters()).detach().numpy()
        print(hashlib.sha256(weights).hexdigest(), flush=True)


def live(folder, life, kill=None):
    """True if it was killed."""
    if not (first := os.fork()):
        os.setpgid(0, 0)
        Path(folder).mkdir(exist_ok=True)
        os.chdir(folder)
        other = os.fork()
        if folder == "kept":
            tm.watch("record", keep="rng,data")
        train(int(not other), life, kill)
        atexit._run_exitfuncs()
        if other:
            os.waitpid(other, 0)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]) == -signal.SIGKILL


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    gc.freeze()
    live("plain", 0)
    draw = random.Random(0)
    kills = sum(live("kept", n, (draw.randrange(5), draw.uniform(0, 0.05))) for n in range(KILLS))
    live("kept", KILLS)
    print(kills)
