"""A training script that resumes exactly, from the middle of an epoch. It needs torchdata.

python resumable.py --out DIR [--resume]
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainmem as tm

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--every", type=int, default=7, help="updates between checkpoints")
args = parser.parse_args()

torch.manual_seed(0)
features = torch.randn(80, 10)
loader = StatefulDataLoader(TensorDataset(features, features[:, :3].argmax(1)), 8, shuffle=True)
model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
learner = tm.Learner(model, optimizer, scheduler=scheduler, average=average)
recorder = tm.Recorder(args.out / "record", learner)

checkpoint = args.out / "state.safetensors"
step = tm.restore_state(checkpoint, learner, data=loader)["step"] if args.resume else 0
while step < 30:
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(model)
        step += 1
        recorder.log(step, (x, y), loss=loss, label=y[0])
        if step % args.every == 0:
            tm.save_state(checkpoint, learner, data=loader, step=step)
