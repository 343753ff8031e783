"""Checkpoints of all formats. Whole runs of the frameworks are tested with their callbacks."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import toys
from safetensors.torch import save_file
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

import trainmem as tm
from trainmem.learner.stepping import Stepper


def by_dimension(model):
    return [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == big],
            "weight_decay": 0.5 * big,
        }
        for big in (True, False)
    ]


def head_first(model):
    return [{"params": model[4].parameters(), "lr": 0.1}, {"params": model[:2].parameters()}]


def train(groups=nn.Module.parameters, kind=optim.AdamW, make=toys.cnn):
    torch.manual_seed(0)
    model = make()
    optimizer = kind(groups(model), lr=0.02)
    scheduler = schedule(optimizer)
    for batch in toys.batches(3):
        toys.step(model, optimizer, batch)
        scheduler.step()
    return model, optimizer, scheduler


schedule = partial(optim.lr_scheduler.LinearLR, total_iters=9)


def saved(folder, model, optimizer, scheduler, **changes):
    content = {
        "ema": toys.cnn().state_dict(),
        "net": model.state_dict(),
        "o": optimizer.state_dict(),
        "s": scheduler.state_dict(),
    }
    torch.save({**content, **changes}, folder / "last.pt")
    return folder / "last.pt"


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
@pytest.mark.parametrize(
    "groups", [nn.Module.parameters, nn.Module.named_parameters, by_dimension, head_first]
)
def test_the_next_updates_are_those_of_the_run(tmp_path, groups, kind):
    model, optimizer, scheduler = train(groups, kind)
    compiled = {f"_orig_mod.{name}": value for name, value in model.state_dict().items()}
    learner = tm.Learner.from_checkpoint(
        saved(tmp_path, model, optimizer, scheduler, net=compiled),
        toys.cnn(),
        kind,
        scheduler=schedule,
    )
    for batch in toys.PROBE:
        toys.step(model, optimizer, batch)
        scheduler.step()
        Stepper(learner).step(batch)
    toys.assert_same(learner.model.state_dict(), model.state_dict())


def twins():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 16), nn.Linear(16, 16)).double()


@pytest.mark.filterwarnings("ignore:The checkpoint holds a scheduler")
def test_groups_that_shapes_cannot_settle_need_the_optimizer_itself(tmp_path):
    def backwards(model):
        return [{"params": model[2].parameters(), "lr": 0.1}, {"params": model[1].parameters()}]

    run, model = train(backwards, make=twins), twins()
    with pytest.raises(tm.InputError, match="several ways"):
        tm.Learner.from_checkpoint(saved(tmp_path, *run), model, optim.AdamW)
    learner = tm.Learner.from_checkpoint(
        saved(tmp_path, *run), model, optim.AdamW(backwards(model))
    )
    toys.assert_same(learner.optimizers[0].state_dict(), run[1].state_dict())


def wider():
    model = toys.cnn()
    model[4] = nn.Linear(8, 5)
    return model


@pytest.mark.parametrize(
    ("changes", "make", "kind", "message"),
    [
        ({"o": None}, toys.cnn, optim.AdamW, "no optimizer state"),
        ({}, wider, optim.AdamW, r"4\.weight has shape \(3, 8\)"),
        ({}, toys.cnn, optim.SGD, "not written by SGD"),
        (
            {"net": dict(toys.cnn().named_parameters())},
            toys.cnn,
            optim.AdamW,
            r"no 1\.running_mean",
        ),
        ({"where": Path("data")}, toys.cnn, optim.AdamW, "allow_pickle"),
        ({}, toys.cnn, lambda groups: optim.AdamW(groups[0]["params"][::-1]), "does not fit"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, changes, make, kind, message):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(tm.InputError, match=message):
        tm.Learner.from_checkpoint(saved(tmp_path, *train(), **changes), model, kind)
    toys.assert_same(model.state_dict(), before)


def as_our_own(folder, model, optimizer, scheduler):
    return tm.save_state(folder / "s", tm.Learner(model, optimizer, scheduler=scheduler))


def as_files_side_by_side(folder, model, optimizer, scheduler):
    (folder / "unet").mkdir()
    save_file(model.state_dict(), folder / "unet/diffusion_pytorch_model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optim.pth.tar")
    torch.save(scheduler.state_dict(), folder / "scheduler.bin")
    torch.save({"torch_manual_seed": torch.get_rng_state()}, folder / "random_states_0.pkl")
    (folder / "notes.txt").write_text("not a checkpoint")
    return folder


def as_distributed(folder, model, optimizer, scheduler):
    weights, slots = get_state_dict(model, optimizer)
    state = {"model": weights, "optim": slots, "scheduler": scheduler.state_dict()}
    dcp.save({"app": state}, checkpoint_id=folder)
    return folder


def with_a_last_epoch(folder, *parts):
    return saved(folder, *parts, last_epoch=7)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "save", [as_our_own, as_files_side_by_side, as_distributed, with_a_last_epoch]
)
def test_each_way_of_saving_continues_the_run(tmp_path, save):
    model, optimizer, scheduler = train(by_dimension)
    path = save(tmp_path, model, optimizer, scheduler)
    learner = tm.Learner.from_checkpoint(path, toys.cnn(), optim.AdamW, scheduler=schedule)
    for batch in toys.PROBE:
        toys.step(model, optimizer, batch)
        scheduler.step()
        Stepper(learner).step(batch)
    toys.assert_same(learner.model.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:The checkpoint holds a scheduler")
def test_saved_names_decide_over_the_order(tmp_path):
    run, model = train(nn.Module.named_parameters, make=twins), twins()
    backwards = optim.AdamW(list(model.parameters())[::-1])
    tm.Learner.from_checkpoint(saved(tmp_path, *run), model, backwards)
    toys.assert_same(backwards.state[model[1].weight], run[1].state[run[0][1].weight])


def test_a_final_export_is_not_joined_with_an_earlier_optimizer(tmp_path):
    run = train()
    save_file(run[0].state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "checkpoint-1").mkdir()
    as_files_side_by_side(tmp_path / "checkpoint-1", *run)
    with pytest.raises(tm.InputError, match="checkpoint-1/optim"):
        tm.Learner.from_checkpoint(tmp_path, toys.cnn(), optim.AdamW)


@pytest.mark.parametrize("kind", ["renamed on export", "adapter with a head"])
def test_weights_that_hugging_face_saves_under_other_names(tmp_path, kind):
    import peft
    import transformers as hf

    def make():
        sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 1}
        if kind == "renamed on export":
            return hf.ViTModel(hf.ViTConfig(**sizes, num_hidden_layers=1, image_size=16))
        config = hf.BertConfig(**sizes, num_hidden_layers=1, vocab_size=9)
        lora = peft.LoraConfig(r=2, task_type="SEQ_CLS")
        return peft.get_peft_model(hf.BertForSequenceClassification(config), lora)

    def trained(model):
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    (model := make()).save_pretrained(tmp_path)
    torch.save(optim.AdamW(trained(model)).state_dict(), tmp_path / "optimizer.pt")
    loaded = tm.Learner.from_checkpoint(tmp_path, make(), optim.AdamW).model
    assert all(map(torch.equal, trained(loaded), trained(model)))
