"""An Accelerate script that knows nothing of trainmem. It saves at each epoch's end."""

import sys

import loopback  # noqa: F401
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

out, fault = sys.argv[2], sys.argv[4]
accelerator = Accelerator(cpu=True)
set_seed(0)
rows = TensorDataset(torch.randn(32, 6), torch.randint(3, (32,)))
net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.ReLU(), nn.Linear(12, 3))
average, optimizer = AveragedModel(net), torch.optim.AdamW(net.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(rows, 4))
if fault != "average":
    accelerator.register_for_checkpointing(average)
if resume := "--resume" in sys.argv:
    accelerator.load_state(out)
for epoch in range(resume, 2):
    for x, y in loader:
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
    if epoch == 0:
        accelerator.save_state(out)
accelerator.end_training()
