"""A classifier ends in different places when its sampler is not ergodic.

The sampler picks a side once, and then serves mostly low digits or mostly high ones. Its pooled
Markov mimic has the same one-step statistics, but forgets. The digits are scikit-learn's copy of
"Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
"""

import numpy as np
import torch
from sklearn.datasets import load_digits  # pip install scikit-learn

import trainmem as tm

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
probe = images[1500:], labels[1500:]
sides = [np.flatnonzero((digits[:1500] >= 5) == high) for high in (False, True)]

sampler = tm.sa.mixture([[0.9, 0.1], [0.1, 0.9]])


def batch(side, rng):
    rows = rng.choice(sides[side], 32)
    return images[rows], labels[rows]


def build(seed):
    model = torch.nn.Linear(64, 10)
    return tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))


def share_called_high(order, rng):
    """Train with falling step sizes, and count the probe images that are called 5 or more."""
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step, side in enumerate(order):
        optimizer.param_groups[0]["lr"] = 1 / (1 + step / 20) ** 0.7
        inputs, targets = batch(side, rng)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return round((model(probe[0]).argmax(dim=1) >= 5).float().mean().item(), 2)


torch.manual_seed(0)
rng = np.random.default_rng(0)
print("Share of the probe that each trained model calls a high digit:")
for name, noise in (("the sampler", sampler), ("its mimic", tm.sa.mimic(sampler).noise)):
    orders = tm.sa.sample(noise, 250, runs=8)
    print(f"  under {name}:", sorted(share_called_high(order, rng) for order in orders))

# The same sampler chooses the batches of two histories, and of the phase that they then share.
histories = tm.sa.histories(sampler, batch, k=6)
print(tm.backflow(build, histories, [probe], seeds=3, repeats=6, conditions=("carry", "reset")))
