import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import trainmem as tm
from trainmem.records import recorder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def logged(folder, name):
    return [json.loads(line)[name] for line in (folder / "steps.jsonl").read_text().splitlines()]


def test_lightning(tmp_path):
    import lightning

    from trainmem.lightning import RecorderCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(name, epochs, resume=None):
        torch.manual_seed(0)
        callback = RecorderCallback(tmp_path / name, values=lambda batch: {"size": len(batch)})
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=2,
            callbacks=[callback],
            accelerator="cpu",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(12, 2), 3), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{name}.ckpt")

    fit("a", 2)
    fit("b", 1)
    fit("b", 2, resume=tmp_path / "b.ckpt")
    assert (logged(tmp_path / "b", "step"), logged(tmp_path / "b", "size")) == (
        [1, 2, 3, 4],
        [3] * 4,
    )
    records = tm.diff(tmp_path / "a", tmp_path / "b")
    assert (records.first_step, records.carrier) == (3, "rng")  # Lightning saves no generator
    files = tm.diff(tmp_path / "a.ckpt", tmp_path / "b.ckpt")
    assert {d.carrier for d in files.differences} - {"other"} == {"weights", "optimizer"}
    assert "rng" in files.absent


def test_the_callbacks_record_on_every_rank(tmp_path, monkeypatch):
    from trainmem import huggingface, lightning

    monkeypatch.setattr(recorder, "rank_and_count", lambda: (1, 2))
    model = nn.Linear(1, 1)
    model.hparams, optimizer = {}, torch.optim.SGD(model.parameters())
    run = SimpleNamespace(global_step=0, is_global_zero=False, is_world_process_zero=False)
    vars(run).update(optimizers=[optimizer], lr_scheduler_configs=[], precision_plugin=None)
    lit, hugging = lightning.RecorderCallback(tmp_path), huggingface.RecorderCallback(tmp_path)
    lit.on_train_start(run, model)
    run.global_step = 1
    lit.on_train_batch_end(run, model, None, torch.ones(1), 0)
    hugging.on_train_begin(None, run, None, model=model, optimizer=optimizer, lr_scheduler=None)
    run.global_step = 2
    hugging.on_step_end(None, run, None)
    assert logged(tmp_path / "rank-1", "step") == [1, 2]


def test_trainer(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from trainmem.huggingface import RecorderCallback

    def fit(name, resume=None, **options):
        torch.manual_seed(0)
        rows = [{"input_ids": t, "labels": t} for t in torch.randint(9, (48, 4))]
        model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))
        settings = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": [], **options}
        callbacks = [RecorderCallback(tmp_path / name / "record")]
        arguments = TrainingArguments(tmp_path / name, **settings)
        Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train(resume)
        return tmp_path / name

    a = fit("a")
    b = fit("b", str(a / "checkpoint-2"))
    c = fit("c", str(a / "checkpoint-2"), ignore_data_skip=True)
    assert logged(b / "record", "step") == [3, 4]
    assert tm.diff(a / "record", b / "record").equal
    records = tm.diff(a / "record", c / "record")
    assert (records.first_step, records.carrier) == (3, "data")
    assert "args.ignore_data_skip" in [each["setting"] for each in records.settings]
    files = tm.diff(a / "checkpoint-2", a / "checkpoint-4")
    assert {d.carrier for d in files.differences} == {
        "weights",
        "optimizer",
        "schedule",
        "rng",
        "other",
    }
    assert "training_args.bin" in files.notes[0]
