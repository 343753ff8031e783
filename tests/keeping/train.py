"""`python train.py DIR STYLE [stop]`: it resumes if it can, and saves in its second epoch."""

import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FOLDER, STYLE = Path(sys.argv[1]), sys.argv[2]
SAVE_AT, UPDATES = 8, 20


class Rows(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, row):
        return {"x": torch.full((3,), row / 24) + random.random() + torch.rand(3)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x):
        return {"loss": (self.layers(x) - x[:, :1]).square().mean()}


def plain(loader, warms_up=True):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    done = seen = 0
    if (FOLDER / "last.pt").exists():
        weights, moments, done = torch.load(FOLDER / "last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while done < UPDATES:
        for batch in loader:
            if warms_up:
                seen += 1
            (model(**batch)["loss"] * (1 + seen)).backward()
            optimizer.step()
            optimizer.zero_grad()
            done += 1
            if done == SAVE_AT:
                torch.save([model.state_dict(), optimizer.state_dict(), done], FOLDER / "last.pt")
                if "stop" in sys.argv:
                    sys.exit()
                if "evaluates" in sys.argv:
                    print(model(torch.rand(2, 3)))
            if done == UPDATES:
                break


def accelerate(loader):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    seedable = DataLoaderConfiguration(use_seedable_sampler=True)
    plain(Accelerator(cpu=True, dataloader_config=seedable).prepare(loader), warms_up=False)


def lightning(loader):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

        def on_train_batch_end(self, *_):
            if self.global_step == SAVE_AT:
                self.trainer.save_checkpoint(file)

    file = FOLDER / "last.ckpt"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    held_out = DataLoader(Rows(), 12, num_workers=1, persistent_workers=True)
    lightning.Trainer(accelerator="cpu", max_steps=UPDATES, **quiet).fit(
        Task(), loader, held_out, ckpt_path=file if file.exists() else None
    )


def trainer(loader):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        FOLDER,
        use_cpu=True,
        report_to=[],
        max_steps=UPDATES // 2,
        save_steps=SAVE_AT // 2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        dataloader_num_workers=2,
    )
    resumes = any(FOLDER.glob("checkpoint-*"))
    Trainer(model, arguments, train_dataset=Rows()).train(resume_from_checkpoint=resumes or None)


FOLDER.mkdir(exist_ok=True)
random.seed(0)
torch.manual_seed(0)
model = Net()
globals()[STYLE](DataLoader(Rows(), 4, shuffle=True, num_workers=2))
print(nn.utils.parameters_to_vector(model.parameters()).sum().item().hex())
