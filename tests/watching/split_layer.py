"""Tensor parallelism on plain tensors: python split_layer.py FOLDER [resume]. One rank saves."""

import os
import runpy
import sys
from pathlib import Path

import torch
from torch import distributed

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    runpy.run_path(Path(__file__).parents[1] / "audit" / "scripts" / "loopback.py")
    distributed.init_process_group("gloo")
file, first = Path(sys.argv[1], "last.pt"), 0
torch.manual_seed(rank)
layer = torch.nn.Linear(4, 8 // ranks, bias=False)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
if "resume" in sys.argv:
    whole, first, settings = torch.load(file)
    optimizer.load_state_dict(settings)
    layer.load_state_dict({"weight": whole.chunk(ranks)[rank]})
for step in range(first + 1, 7):
    optimizer.zero_grad()
    layer(torch.full((2, 4), 1 / step)).square().sum().backward()
    optimizer.step()
    if step == 4:
        parts = [torch.empty_like(layer.weight) for _ in range(ranks)]
        distributed.all_gather(parts, layer.weight.detach())
        if not rank:
            torch.save((torch.cat(parts), step, optimizer.state_dict()), file)
