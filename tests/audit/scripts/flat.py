"""All state at module level. It prefetches a batch, evaluates, and then saves."""

import math
import sys
from pathlib import Path

import torch
from torch import nn

folder = Path(sys.argv[sys.argv.index("--out") + 1])
faults = sys.argv[sys.argv.index("--fault") + 1].split("+")


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(20, 8), nn.Dropout(0.1), nn.Linear(8, 20)
        self.head.weight = self.embed.weight

    def forward(self, tokens, targets):
        logits = self.head(self.drop(self.embed(tokens)))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch():
    starts = torch.randint(len(text) - 7, (4,))
    return tuple(torch.stack([text[i + k : i + k + 6] for i in starts]) for k in (0, 1))


@torch.no_grad()
def evaluate():
    model.eval()
    losses = [model(*get_batch())[1].item() for _ in range(3)]
    model.train("mode" not in faults)
    return sum(losses) / 3


torch.manual_seed(7)
text = torch.randint(20, (500,))
model = Bigram()
optimizer = torch.optim.Adam(model.parameters())
it = began = 0
X, Y = get_batch()
if "--resume" in sys.argv:
    checkpoint = torch.load(folder / "ckpt.pt")
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    it = began = checkpoint["it"]
    if "tie" in faults:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    if "prefetch" not in faults:
        X, Y = checkpoint["batch"]
        torch.set_rng_state(checkpoint["rng"])
fast = torch.compile(model) if "compile" in faults else model

while it < 24:
    optimizer.param_groups[0]["lr"] = 0.02 * (1 + math.cos(it / 8))
    if it % 8 == 0 and it and (it > began or "prefetch" in faults):
        print(it, evaluate())
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "it": it}
        torch.save(checkpoint | {"batch": (X, Y), "rng": torch.get_rng_state()}, folder / "ckpt.pt")
    logits, loss = fast(X, Y)
    X, Y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    it += 1
