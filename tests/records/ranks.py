"""Training on several ranks, in processes that talk over the loopback interface."""

import json
import multiprocessing
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from toys import FSDP_ON_CPU

import trainmem as tm
from trainmem.records import recorder, saving  # noqa: F401  (imported once, before the forks)

SHARDED = ("zero", "fsdp") if FSDP_ON_CPU else ("zero",)


def _main(function, folder, ranks, rank):
    torch.set_num_threads(1)  # an earlier test may have started OpenMP threads, which a fork lacks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), ranks, rank)
    function(folder, rank)
    dist.barrier()
    dist.destroy_process_group()


def launch(function, folder, ranks):
    # A fork saves the imports, but autograd refuses one once it has a thread for a device.
    context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "fork")
    processes = [
        context.Process(target=_main, args=(function, folder, ranks, rank), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    assert [process.exitcode for process in processes] == [0] * ranks


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1))


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = network()
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        # With three ranks, rebuilding the buckets would change the order of a sum.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(100 * seed + dist.get_rank())
    return tm.Learner(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))


def alone(function, *arguments):
    """Call it, and check that it joined no collective."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    result = function(*arguments)
    assert dist.group.WORLD._get_sequence_number_for_group() == before
    return result


def train(learner, record, steps, scale=lambda step: 1, after_step=lambda step: None):
    log = alone(tm.Recorder, record, learner).log
    for step in steps:
        x = torch.randn(6, 3) * scale(step)
        learner.optimizers[0].zero_grad()
        learner.model(x).square().mean().backward()
        learner.optimizers[0].step()
        learner.schedulers[0].step()
        alone(log, step, x)
        after_step(step)


def save_distributed(learner, folder):
    """Also the whole state as one torch file, gathered by DTensor and not by our code."""
    model, optimizer = get_state_dict(learner.model, learner.optimizers[0])
    state = {"model": model, "optim": optimizer, "step": 4, "history": [torch.ones(2), "a"]}
    if isinstance(learner.model, nn.Sequential):
        state["model"] = {n: v for n, v in model.items() if "running" not in n}  # a rank's own
    dcp.save(state, checkpoint_id=folder)
    gather = lambda value: value.full_tensor() if hasattr(value, "full_tensor") else value  # noqa: E731
    whole = torch.utils._pytree.tree_map(gather, state)
    if dist.get_rank() == 0:
        torch.save(whole, folder.with_suffix(".pt"))


def all_kinds(folder, rank):
    warnings.filterwarnings("ignore", ".*find_unused_parameters")
    last = rank == dist.get_world_size() - 1
    for kind in ("ddp", *SHARDED):
        _one_kind(kind, folder / kind, last)
    _measure_on_rank_0(folder, rank)
    if FSDP_ON_CPU:
        _save_in_mid_accumulation(folder, rank)


def _save_in_mid_accumulation(folder, rank):
    learner, said = build("fsdp"), []
    for reduces in (False, True):
        learner.model.set_requires_gradient_sync(reduces)
        learner.model(torch.randn(6, 3)).sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tm.TrainmemWarning)
            alone(tm.save_state, folder / "accumulating", learner)
        said.append(" ".join(str(warning.message) for warning in caught))
    (folder / f"accumulating-{rank}.json").write_text(json.dumps(said))


def _measure_on_rank_0(folder, rank):
    *phases, probe = [[batch] for batch in torch.randn(4, 6, 3)]

    def measured(model, optimizer, loss=lambda model, x: model(x).square().mean()):
        learner = tm.Learner(model, optimizer, loss=loss, outputs="values")
        try:
            result = tm.backflow(learner, lambda rng: phases, probe, repeats=1, conditions="carry")
        except tm.InputError as error:
            return str(error)
        outcomes.setdefault("caution", " ".join(result.cautions()))
        return float(result.frame["d2"][0])

    def reduced(model, x):
        dist.all_reduce(x)
        return model(x).square().mean()

    others = {kind: build(kind) for kind in SHARDED}
    live, outcomes = build("ddp"), {}

    def measure(step):
        if step == 2 and rank == 0:
            for kind, each in {"ddp": live, **others}.items():
                outcomes[kind] = alone(measured, each.model, each.optimizers)
            outcomes["unwrapped"] = alone(measured, live.model.module, live.optimizers)
            outcomes["own collective"] = alone(measured, live.model, live.optimizers, reduced)
            (folder / "measured.json").write_text(json.dumps(outcomes))

    train(live, folder / "measured", range(1, 5), after_step=measure)


def _one_kind(kind, folder, last):
    learner = build(kind)

    def save(step):
        if step == 2:
            alone(tm.save_state, folder / "state", learner)
            if kind == "zero":
                learner.optimizers[0].consolidate_state_dict()

    train(learner, folder / "whole", range(1, 5), after_step=save)
    tm.save_state(folder / "end", learner)
    if kind == "fsdp":
        save_distributed(learner, folder / "dcp")
    dist.barrier()
    resumed = build(kind, seed=1)
    alone(tm.restore_state, folder / "state", resumed)
    train(resumed, folder / "resumed", range(3, 5))
    tm.save_state(folder / "resumed-end", resumed)
    train(build(kind), folder / "faulty", range(1, 5), lambda step: 1 + (last and step == 3))
