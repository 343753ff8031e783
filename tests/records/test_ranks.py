import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import toys
from records import ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import trainmem as tm
from trainmem.records import recorder, saving

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = pytest.mark.parametrize(
    "kind", ["ddp", "zero", pytest.param("fsdp", marks=toys.needs_fsdp)]
)


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks.launch(ranks.all_kinds, folder, request.param)
    return folder, request.param


@KINDS
def test_each_rank_resumes_with_its_own_state(run, kind):
    folder, count = run[0] / kind, run[1]
    result = tm.diff(folder / "whole", folder / "resumed")
    listed = {2: "0, 1", 3: "0 to 2"}[count]
    assert result.equal and f"(3 to 4) on ranks {listed}" in result.finding.answer
    for suffix in ("", ".rank1"):
        ours, theirs = (load_file(folder / f"{name}{suffix}") for name in ("end", "resumed-end"))
        assert ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)
    paths = [each.path for each in tm.diff(folder / "end", folder / "state").differences]
    assert {"torch", "rank 1: torch"} <= set(paths)


@KINDS
def test_a_fault_is_blamed_on_the_rank_where_it_begins(run, kind):
    folder, last = run[0] / kind, run[1] - 1
    result = tm.diff(folder / "whole", folder / "faulty")
    assert (result.first_step, result.ranks, result.carrier) == (3, [last], "data")
    assert f"step 3 on rank {last}" in str(result) and result.to_dict()["first_rank"] == last


@toys.needs_fsdp
def test_a_save_warns_of_gradients_that_fsdp_holds_back(run):
    held_back, reduced = json.loads((run[0] / "accumulating-1.json").read_text())
    assert "set_requires_gradient_sync(False)" in held_back and not reduced


@toys.needs_fsdp
def test_a_distributed_checkpoint_equals_the_same_state_saved_otherwise(run, tmp_path):
    sharded, state = run[0] / "fsdp/dcp", torch.load(run[0] / "fsdp/dcp.pt")
    dcp.save(state, checkpoint_id=tmp_path / "one")
    dcp_to_torch_save(sharded, tmp_path / "consolidated")
    for other in (tmp_path / "one", tmp_path / "consolidated", run[0] / "fsdp/dcp.pt"):
        assert tm.diff(sharded, other).equal and tm.diff(other, sharded).equal
    state["optim"]["state"]["0.weight"]["exp_avg"][4, 2] += 1  # in the last rank's shard
    torch.save(state, tmp_path / "changed")
    (found,) = tm.diff(sharded, tmp_path / "changed").differences
    assert (found.carrier, found.element, round(found.distance, 3)) == ("optimizer", "[4, 2]", 1)


@pytest.mark.filterwarnings("ignore:The checkpoint holds a scheduler")
def test_one_process_restores_an_unsharded_state_of_several_with_a_warning(run):
    folder, count = run
    model = nn.ModuleDict({"module": ranks.network()})
    optimizer = torch.optim.Adam(model.parameters())
    learner = tm.Learner(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))
    with pytest.warns(tm.TrainmemWarning, match=f"saved on {count} rank.*not continue exactly"):
        tm.restore_state(folder / "ddp/state", learner)
    loaded = tm.Learner.from_checkpoint(folder / "ddp/state", ranks.network(), torch.optim.Adam)
    toys.assert_same(optimizer.state_dict()["state"], loaded.optimizers[0].state_dict()["state"])
    toys.assert_same(model.module.state_dict(), loaded.model.state_dict())


def test_a_measurement_on_one_rank_works_or_is_refused_and_joins_no_collective(run):
    outcomes = json.loads((run[0] / "measured.json").read_text())
    assert outcomes["ddp"] == outcomes["unwrapped"] > 0
    assert "this rank alone" in outcomes["caution"]
    assert not toys.FSDP_ON_CPU or "is sharded" in outcomes["fsdp"]
    assert all("talks to the other ranks" in outcomes[kind] for kind in ("zero", "own collective"))
    assert tm.diff(run[0] / "ddp/whole", run[0] / "measured").equal


@pytest.mark.filterwarnings("ignore:The checkpoint holds a scheduler")
def test_one_process_refuses_the_shards_of_several(run, tmp_path):
    folder, count = run
    model = ranks.network()
    learner = tm.Learner(model, torch.optim.Adam(model.parameters()))
    with pytest.raises(tm.InputError, match=f"saved on {count} rank.*this run has 1"):
        tm.restore_state(folder / "zero/state", learner)
    tm.Recorder(tmp_path, learner).log(1)
    with pytest.raises(tm.InputError, match=f"recorded on {count} rank"):
        tm.diff(folder / "ddp/whole", tmp_path)
    for kind in ranks.SHARDED:
        with pytest.raises(tm.InputError, match="one rank's shard"):
            tm.Learner.from_checkpoint(folder / kind / "state", model, torch.optim.Adam)
    loaded = tm.Learner.from_checkpoint(folder / "ddp/state", model, torch.optim.Adam)
    assert loaded.optimizers[0].state[model[0].weight]["step"] == 2


@pytest.fixture
def as_rank(monkeypatch):
    """No rank talks to another, so one process can play them in turn."""
    serials = {0: {}, 1: {}}

    def become(rank):
        monkeypatch.setattr(saving.rank_files, "_serials", serials[rank])
        for module in (saving, recorder):
            monkeypatch.setattr(module, "rank_and_count", lambda: (rank, 2))
        torch.manual_seed(rank)
        model = nn.Linear(1, 1)
        return tm.Learner(model, torch.optim.SGD(model.parameters()))

    return become


def test_after_a_save_that_one_rank_did_not_finish_all_restore_the_one_before(tmp_path, as_rank):
    for rank, step in [(1, 1), (0, 1), (0, 2), (1, 2), (0, 3), (0, 4)]:
        tm.save_state(tmp_path / "s", as_rank(rank), step=step)
    for rank in (0, 1):
        with pytest.warns(tm.TrainmemWarning, match="did not finish"):
            assert tm.restore_state(tmp_path / "s", as_rank(rank)) == {"step": 2}
    for rank in (1, 0):
        tm.save_state(tmp_path / "s", as_rank(rank), step=5)
    assert [tm.restore_state(tmp_path / "s", as_rank(rank))["step"] for rank in (0, 1)] == [5, 5]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["s", "s.rank1"]


def test_a_first_save_that_one_rank_did_not_finish_is_refused(tmp_path, as_rank):
    tm.save_state(tmp_path / "t", as_rank(1))
    with pytest.raises(tm.InputError, match="rank 0 is missing"):
        tm.restore_state(tmp_path / "t", as_rank(0))


def test_a_save_on_rank_0_alone_restores_everywhere_with_a_warning(tmp_path, as_rank):
    tm.save_state(tmp_path / "s", as_rank(0), step=3)
    with pytest.warns(tm.TrainmemWarning, match="generators.* of rank 0"):
        assert tm.restore_state(tmp_path / "s", as_rank(1)) == {"step": 3}


def test_more_ranks_restore_the_state_of_one_process_and_not_an_older_file(tmp_path, as_rank):
    model = nn.Linear(1, 1)
    tm.save_state(tmp_path / "one", tm.Learner(model, torch.optim.SGD(model.parameters())), step=7)
    tm.save_state(tmp_path / "s", as_rank(1), step=3)
    (tmp_path / "one").replace(tmp_path / "s")
    for rank in (0, 1):
        with pytest.warns(tm.TrainmemWarning, match="saved on 1 rank"):
            assert tm.restore_state(tmp_path / "s", as_rank(rank)) == {"step": 7}


def test_each_rank_may_be_given_a_path_of_its_own(tmp_path, as_rank):
    for step in (1, 2):
        assert tm.save_state(tmp_path / "s1", as_rank(1), step=step).is_file()
    assert tm.restore_state(tmp_path / "s1", as_rank(1)) == {"step": 2}
    for name in "ab":
        tm.Recorder(tmp_path / name, as_rank(1)).log(1, name)
    assert tm.diff(tmp_path / "a", tmp_path / "b").ranks == [1]


def test_a_rank_that_only_one_record_has_is_named(run, tmp_path):
    shutil.copytree(run[0] / "ddp/whole", tmp_path / "a", ignore=lambda *_: ["rank-1"])
    assert "not rank 1" in tm.diff(tmp_path / "a", run[0] / "ddp/whole").notes[0]
