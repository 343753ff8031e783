"""A hard job for a watch: updates of about 10 ms, a Python tokenizer in a worker, and many saves.

python short_updates.py DIR [UPDATES]
"""

import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS = {f"word{index}": index for index in range(2000)}


class Texts(Dataset):
    def __init__(self, count):
        self.texts = [" ".join(random.choices(list(WORDS), k=64)).title() for _ in range(count)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        tokens = [WORDS[word.strip(",.").lower()] for word in self.texts[index].split()]
        return torch.tensor(tokens), tokens[0] % 4


def main(out, updates):
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    on_gpu = torch.cuda.is_available()
    device, width, depth = ("cuda", 512, 6) if on_gpu else ("cpu", 32, 2)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(len(WORDS), width), *layers, nn.Linear(width, 4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    training = DataLoader(Texts(200 * 12), 12, shuffle=True, num_workers=1, pin_memory=on_gpu)
    validation = DataLoader(Texts(240), 12)

    def loss_of(tokens, labels):
        logits = model(tokens.to(device, non_blocking=True))[:, 0]
        return nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))

    out.mkdir(parents=True, exist_ok=True)
    for epoch in range(updates // len(training)):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            loss_of(*batch).backward()
            optimizer.step()
            scheduler.step()
        parts = [part.state_dict() for part in (model, optimizer, scheduler)]
        torch.save([epoch, parts, torch.get_rng_state()], out / "last.pt")
        model.eval()
        with torch.no_grad():
            print(epoch, sum(loss_of(*batch).item() for batch in validation))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 2000)
