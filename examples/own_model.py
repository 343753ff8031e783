"""Measure back-flow on your own model: here a small network on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits  # pip install scikit-learn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import trainmem as tm

x, y = load_digits(return_X_y=True)
rows = TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y))
train, held_out = random_split(rows, [1297, 500], torch.Generator().manual_seed(0))


def build(seed):  # trainmem seeds the global generators before it calls this
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for inputs, labels in DataLoader(train, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return tm.Learner(model, optimizer)


result = tm.backflow(build, tm.histories.rows(train), held_out, seeds=5, repeats=16)
print(result)
print("Report:", result.save("runs/own-model") / "report.html")
