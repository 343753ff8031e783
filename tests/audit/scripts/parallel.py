"""Two forked ranks under FSDP1, FSDP2, a pipeline or DeepSpeed. "lost" leaves the moments out."""

import os
import sys
from pathlib import Path

import loopback  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

out, words, resume = Path(sys.argv[2]), sys.argv[4].split("+"), "--resume" in sys.argv


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * self.weight


class Block(nn.Sequential):
    pass


class Plain:
    """Each rank saves its own shards."""

    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.file = out / f"{dist.get_rank()}.pt"

    def update(self, x):
        self.model(x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self):
        weights = [p.detach().clone() for p in self.optimizer.param_groups[0]["params"]]
        torch.save([weights, self.optimizer.state_dict()], self.file)

    def load(self):
        weights, moments = torch.load(self.file, weights_only=False)
        for parameter, weight in zip(self.model.parameters(), weights, strict=True):
            parameter.detach().copy_(weight)
        if "lost" not in words:
            self.optimizer.load_state_dict(moments)


class Fsdp1(Plain):
    def __init__(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {"auto_wrap_policy": ModuleWrapPolicy({Block}), "device_id": torch.device("cpu")}
        super().__init__(
            FullyShardedDataParallel(model, use_orig_params="orig" in words, **options)
        )


class Fsdp2(Plain):
    def __init__(self, model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh)
        super().__init__(fully_shard(model, mesh=mesh))

    def save(self):
        super().save()
        with torch.no_grad():
            self.model(torch.ones(4, 16))  # an evaluation, which leaves the root gathered


class Pipeline(Plain):
    def __init__(self, model):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        super().__init__(model[dist.get_rank()])
        stage = PipelineStage(self.model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)

    def update(self, x):
        self.schedule.step(target=x) if dist.get_rank() else self.schedule.step(x)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Zero:
    def __init__(self, model):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed
        from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

        ShareMemCommBuilder.load = lambda *_: None  # it would compile an all-reduce of its own
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        sharding = {"stage": int(words[1]), "stage3_param_persistence_threshold": 0, **sizes}
        config = {"train_batch_size": 8, "zero_optimization": sharding}
        config["zero_allow_untested_optimizer"] = True
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def update(self, x):
        self.engine.backward(self.engine(x).square().mean())
        self.engine.step()

    def save(self):
        self.engine.save_checkpoint(out)

    def load(self):
        self.engine.load_checkpoint(out)
        if "lost" in words:
            self.engine.optimizer.optimizer.state.clear()


def train(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    dist.init_process_group("gloo", f"file://{out}/store-{os.getppid()}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(nn.Linear(16, 16), Scale()) for _ in range(2)))
    job = {"fsdp1": Fsdp1, "fsdp2": Fsdp2, "pipeline": Pipeline, "zero": Zero}[words[0]](model)
    if resume:
        job.load()
    for step in range(3 if resume else 0, 7):
        job.update(torch.randn(4, 16, generator=torch.Generator().manual_seed(2 * step + rank)))
        if step == 2:
            job.save()
    dist.barrier()


torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
