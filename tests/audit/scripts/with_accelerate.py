"""An Accelerate script that knows nothing of trainmem. It saves once, by default after an epoch."""

import sys

import loopback  # noqa: F401
import run_noise
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

out, faults = sys.argv[2], sys.argv[4].split("+")
cured, save_after = "cured" in faults, 11 if "mid-epoch" in faults else 8
config = DataLoaderConfiguration(use_seedable_sampler=cured, data_seed=0 if cured else None)
accelerator = Accelerator(cpu=True, dataloader_config=config)
set_seed(0)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn_like(x), y


augments = "augment" in faults
if cured and augments:
    sys.path.append(".")
    import cure  # the code that the audit has printed
rows = (Jittered if augments else TensorDataset)(
    torch.randn(32 * accelerator.num_processes, 6),
    torch.randint(3, (32 * accelerator.num_processes,)),
)
if "unseeded" in faults:
    torch.manual_seed(run_noise.seed())
net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.ReLU(), nn.Linear(12, 3))
average, optimizer = AveragedModel(net), torch.optim.AdamW(net.parameters(), lr=0.01)
generator = torch.Generator() if cured and not augments else None
loader = DataLoader(rows, 4, shuffle="mid-epoch" in faults, generator=generator)
model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
if "average" not in faults:
    accelerator.register_for_checkpointing(average)
step = 0
if "--resume" in sys.argv:
    accelerator.load_state(out)
    step = save_after
first, done = divmod(step, len(loader))
for epoch in range(first, 3):
    batches = loader
    if cured and augments:
        batches = cure.seeded(loader, epoch)
    elif cured:
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, done) if epoch == first else loader
    for index, (x, y) in enumerate(batches):
        if augments and epoch == first and index < done:
            continue
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
        step += 1
        if step == save_after and step % len(loader):
            accelerator.save_state(out)
    if step == save_after:
        accelerator.save_state(out)
accelerator.end_training()
