"""Three choices that studies make on a CPU, each against its alternative, for the 32-64-128 CNN."""

import multiprocessing
import time

import torch

from trainmem.zoo.models import cnn


def setup(layout=torch.channels_last, rows=256):
    model = cnn((3, 32, 32), 100).to(memory_format=layout)
    return model, torch.rand(rows, 3, 32, 32).contiguous(memory_format=layout)


def seconds(function, times):
    function()
    began = time.perf_counter()
    for _ in range(times):
        function()
    return (time.perf_counter() - began) / times


def step_seconds(threads=2, layout=torch.channels_last):
    torch.set_num_threads(threads)
    model, x = setup(layout)
    return seconds(lambda: model(x).sum().backward(), 20)


@torch.no_grad()
def probe_seconds(size):
    model, x = setup(rows=2000)
    return seconds(lambda: [model.eval()(piece) for piece in x.split(size)], 4)


if __name__ == "__main__":
    usual = step_seconds()
    print(f"channels-last: {step_seconds(2, torch.contiguous_format) / usual:.2f}×")
    print(f"probe in pieces of 64, against 500: {probe_seconds(500) / probe_seconds(64):.2f}×")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        each = pool.map(step_seconds, [1, 1], chunksize=1)
    print(f"two processes, against two threads: {usual * sum(1 / s for s in each):.2f}×")
