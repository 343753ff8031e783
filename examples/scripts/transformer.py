"""A small language model as it is trained on a GPU: fp16, a scaler, dropout and fused AdamW.

python transformer.py --out DIR [--resume] [--lose-moments] [--lose-generators]
Without a GPU it runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--lose-moments", action="store_true")
parser.add_argument("--lose-generators", action="store_true")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device, width = ("cuda", 512) if on_gpu else ("cpu", 16)
generators = torch.cuda if on_gpu else torch
torch.manual_seed(0)
text = (torch.randint(3, (60, 16, 33)).cumsum(2) % 100).to(device)
layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
model = nn.ModuleList([nn.Embedding(100, width), layer, nn.Linear(width, 100)]).to(device)
mask = nn.Transformer.generate_square_subsequent_mask(32, device=device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=on_gpu)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(text))
scaler = torch.amp.GradScaler(device, enabled=on_gpu)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

done = 0
if args.resume:
    saved = torch.load(args.out / "last.pt")
    if args.lose_moments:
        saved["optimizer"]["state"] = {}
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    if not args.lose_generators:
        generators.set_rng_state(saved["rng"])
    done = saved["update"]

for update in range(done + 1, len(text) + 1):
    tokens = text[update - 1]
    with torch.autocast(device, enabled=on_gpu):
        logits = model[2](model[1](model[0](tokens[:, :-1]), mask, is_causal=True))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
    if update in (20, 40):
        state = {name: part.state_dict() for name, part in parts.items()}
        args.out.mkdir(parents=True, exist_ok=True)
        state |= {"rng": generators.get_rng_state(), "update": update}
        torch.save(state, args.out / "draft")
        (args.out / "draft").replace(args.out / "last.pt")
