"""`save_state` with FullyShardedDataParallel, whose shards are ordinary tensors."""

import pytest
import torch
import torch.distributed as dist
import toys
from records import ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import trainmem as tm


def build(seed, **options):
    torch.manual_seed(seed)
    frozen = nn.Linear(5, 5).requires_grad_(False)
    model = FullyShardedDataParallel(
        nn.Sequential(nn.Linear(3, 5), nn.Dropout(), frozen, nn.Linear(5, 1)),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        **options,
    )
    torch.manual_seed(100 * seed + dist.get_rank())
    return tm.Learner(model, torch.optim.Adam(model.parameters(), lr=0.1))


def train(learner):
    for _ in range(2):
        learner.optimizers[0].zero_grad()
        learner.model(torch.randn(6, 3)).square().mean().backward()
        learner.optimizers[0].step()
    return [parameter.detach().clone() for parameter in learner.model.parameters()]


def resume_each_rank(folder, rank):
    for use_orig_params in (False, True):
        path = folder / f"state-{use_orig_params}"
        learner = build(0, use_orig_params=use_orig_params)
        train(learner)
        ranks.alone(tm.save_state, path, learner)
        expected = train(learner)
        resumed = build(1, use_orig_params=use_orig_params)
        resumed.model.eval()
        ranks.alone(tm.restore_state, path, resumed)
        assert resumed.model.training
        toys.assert_same(train(resumed), expected)


def save_on_rank_0(path, learner):
    if dist.get_rank() == 0:
        tm.save_state(path, learner)
    dist.barrier()


def restore_the_file_of_rank_0(folder, rank):
    for use_orig_params in (False, True):
        learner = build(0, use_orig_params=use_orig_params)
        unwrapped = tm.Learner(learner.model.module[0].module, learner.optimizers)
        for name, saved in (("whole", learner), ("inner", unwrapped)):
            path = folder / f"{name}-{use_orig_params}"
            save_on_rank_0(path, saved)
            if rank == 1:
                with pytest.raises(tm.InputError, match="state of rank 1 is missing"):
                    tm.restore_state(path, saved)
    learner = build(0, sharding_strategy=ShardingStrategy.NO_SHARD)
    save_on_rank_0(folder / "replicated", learner)
    if rank == 1:
        with pytest.warns(tm.TrainmemWarning, match="generators"):
            tm.restore_state(folder / "replicated", learner)
        assert learner.model.rank == 1


@pytest.mark.slow
@toys.needs_fsdp
@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
@pytest.mark.parametrize("check", [resume_each_rank, restore_the_file_of_rank_0])
def test_each_rank_needs_its_own_file_and_resumes_from_it(tmp_path, check):
    ranks.launch(check, tmp_path, 2)


def test_a_weight_without_data_is_refused(tmp_path):
    model = nn.Linear(2, 2)
    learner = tm.Learner(model, torch.optim.SGD(model.parameters()))
    tm.save_state(tmp_path / "state", learner)
    model.bias.untyped_storage().resize_(0)
    for function in (tm.restore_state, tm.save_state):
        with pytest.raises(tm.InputError, match="bias has no data"):
            function(tmp_path / "state", learner)


def test_a_freed_attribute_is_saved_by_its_shape_and_left_alone(tmp_path):
    model = nn.Linear(2, 2)
    model.gathered = gathered = torch.ones(8)[4:]
    gathered.untyped_storage().resize_(0)
    learner = tm.Learner(model, torch.optim.SGD(model.parameters()))
    tm.restore_state(tm.save_state(tmp_path / "state", learner), learner)
    assert model.gathered is gathered and gathered.untyped_storage().nbytes() == 0
