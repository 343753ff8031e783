"""Training that a framework runs: python frameworks.py lightning|trainer [RANKS]."""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn


def lightning(ranks="1"):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch), batch[:, :3].argmax(1))
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch), batch[:, :3].argmax(1))
            self.log("held out", loss, sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    loader = torch.utils.data.DataLoader(torch.randn(128, 6), 8, shuffle=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(
        max_steps=72, accelerator="cpu", devices=int(ranks), accumulate_grad_batches=2, **quiet
    )
    trainer.fit(Module(), loader, loader)


def trainer():
    import peft
    import transformers as hf

    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    rows = [(n + torch.arange(4 + n % 9)) % 32 for n in range(500)]

    def collate(batch):
        labels = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    arguments = hf.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=72,
        learning_rate=0.01,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        logging_steps=2,
        save_steps=30,
        eval_strategy="steps",
        eval_steps=60,
        use_cpu=True,
        remove_unused_columns=False,
    )
    hf.Trainer(
        model, arguments, data_collator=collate, train_dataset=rows[64:], eval_dataset=rows[:64]
    ).train()


if __name__ == "__main__":
    runpy.run_path(Path(__file__).parents[2] / "audit" / "scripts" / "loopback.py")
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
